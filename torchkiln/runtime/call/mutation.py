"""Inputs that the model changes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.errors import KilnError
from torchkiln.common.signature import Signature
from torchkiln.common.torch_tensors import is_torch_tensor, to_array, to_tensor
from torchkiln.runtime.memory.buffers import overlapping

_MOST_OVERLAP_WORK: Any = 10_000  # Deciding exactly can take exponential time.


def _sharing_memory(values: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """Yields the positions of each pair of inputs that share memory."""
    on_host, storages = dict[int, np.ndarray](), dict[int, list[int]]()
    for position, value in enumerate(values):
        if is_torch_tensor(value) and value.device.type != "cpu":
            earlier = storages.setdefault(value.untyped_storage().data_ptr(), [])
            yield from ((other, position) for other in earlier if value.numel())
            earlier.append(position)
        elif is_torch_tensor(value) or isinstance(value, np.ndarray):
            on_host[position] = to_array(value) if is_torch_tensor(value) else value
    positions, arrays = list(on_host), list(on_host.values())
    for i, j in overlapping(arrays):
        with contextlib.suppress(np.exceptions.TooHardError):
            if not np.shares_memory(arrays[i], arrays[j], _MOST_OVERLAP_WORK):
                continue
        yield positions[i], positions[j]


def require_own_memory(signature: Signature, values: Sequence[Any]) -> None:
    names, changed = [spec.name for spec in signature.inputs], set(signature.changed_inputs)
    for position in signature.changed_inputs:
        _require_writable(values[position], names[position])
    for pair in _sharing_memory(values):
        for position, other in (x for x in (pair, pair[::-1]) if x[0] in changed):
            raise KilnError(
                f"the model changes input '{names[position]}', which shares memory with input "
                f"'{names[other]}'. Pass a copy."
            )


def _require_writable(value: Any, name: str) -> None:
    if not (is_torch_tensor(value) or (isinstance(value, np.ndarray) and value.flags.writeable)):
        raise KilnError(f"the model changes input '{name}', so it must be a writable array.")
    strides = value.stride() if is_torch_tensor(value) else value.strides
    if 0 not in value.shape and any(
        size > 1 and not step for size, step in zip(value.shape, strides)
    ):
        raise KilnError(f"the model changes input '{name}', so it cannot be a broadcast. Copy it.")


def _on_host(result: Any) -> np.ndarray:
    return to_array(result) if is_torch_tensor(result) else np.asarray(result)


def write_back(signature: Signature, values: Sequence[Any], results: Sequence[Any]) -> None:
    """Writes the new values into the inputs: all of them, or none if one does not fit its
    input's dtype.
    """
    pairs = [(values[i], new) for i, new in zip(signature.changed_inputs, results)]
    for position, (value, new) in zip(signature.changed_inputs, pairs):
        dtype = to_array(value.new_empty(0)).dtype if is_torch_tensor(value) else value.dtype
        if dtype != BY_NAME[(spec := signature.inputs[position]).dtype].numpy:
            with np.errstate(all="ignore"):
                narrow = (wide := _on_host(new)).astype(dtype)
            if (narrow != wide if dtype.kind in "iu" else np.isinf(narrow) != np.isinf(wide)).any():
                raise KilnError(
                    f"the model changes input '{spec.name}' to values that do not fit in {dtype}. "
                    f"Pass it as {spec.dtype}."
                )
    for value, new in pairs:
        if is_torch_tensor(value):
            value.detach().copy_(to_tensor(new))
        else:
            np.copyto(value, _on_host(new), casting="unsafe")
