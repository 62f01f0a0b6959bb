"""Running a module on items of several lengths, in batches that waste little on padding."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.signature import Signature
from torchkiln.runtime.call.entry import EntryPoint

Item = Mapping[str, np.ndarray]  # By input. Each lacks the batch's axis.

# The tokens in a batch. With more, a CPU's activations would leave its caches.
_CPU_TOKENS, _GPU_TOKENS = 1024, 16384
_TOKENS_PER_IMAGE = 256
_PADDING_SHARE = 32  # A batch may be padded by one part in so many of those tokens.


def extents_of(signature: Signature, axis: int) -> tuple[int, int | None]:
    """Returns the least and the greatest size of an axis of the first input."""
    size = signature.inputs[0].shape[axis]
    found = (x.extents for x in signature.symbols if x.name == size)
    return (size, size) if isinstance(size, int) else next(found, (1, None))


class Batcher:
    def __init__(self, entry: EntryPoint, fills: Mapping[str, int] | None, on_cpu: bool) -> None:
        """`fills` has the value that pads each input. Without it, only equal lengths are joined."""
        self._entry, self._fills = entry, fills
        self.width = int(entry.signature.outputs[0].shape[-1])
        self._tokens = _CPU_TOKENS if on_cpu else _GPU_TOKENS
        self._fewest, self._most = extents_of(entry.signature, 0)
        self._shortest = extents_of(entry.signature, 1)[0] if fills else 0

    def run(self, items: Sequence[Item]) -> np.ndarray:
        """Returns the first output's row for each item, in f32."""
        lengths = [_length_of(item) for item in items]
        order = sorted(range(len(items)), key=lambda i: -lengths[i])
        rows = np.empty((len(items), self.width), np.float32)
        for batch in self._batches(order, lengths):
            inputs = self._inputs([items[i] for i in batch])
            rows[batch] = self._entry.run(inputs)[0][0][: len(batch)]
        return rows

    def _batches(self, order: list[int], lengths: list[int]) -> Iterator[list[int]]:
        batch, padding = list[int](), 0
        most_padding = self._tokens // _PADDING_SHARE if self._fills else 0
        for number in order:
            longest = lengths[batch[0] if batch else number]
            padding += longest - lengths[number]
            is_full = len(batch) == self._most or longest * (len(batch) + 1) > self._tokens
            if batch and (is_full or padding > most_padding):
                yield batch
                batch, padding = [], 0
            batch.append(number)
        yield from [batch] if batch else []

    def _inputs(self, items: list[Item]) -> list[np.ndarray]:
        items = items + items[-1:] * (self._fewest - len(items))
        inputs = []
        for spec in self._entry.signature.inputs:
            length, *rest = items[0][spec.name].shape
            shape = len(items), max(length, self._shortest), *rest
            inputs.append(
                np.full(shape, (self._fills or {}).get(spec.name, 0), BY_NAME[spec.dtype].numpy)
            )
            for row, item in zip(inputs[-1], items):
                row[: len(item[spec.name])] = item[spec.name]
        return inputs


def _length_of(item: Item) -> int:
    first = next(iter(item.values()))
    return len(first) if first.ndim == 1 else _TOKENS_PER_IMAGE
