"""Running the float model on the user's batches, to learn the range of each layer's input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.common.signature import Signature
from torchkiln.common.torch_tensors import is_torch_tensor
from torchkiln.ir.program import Program
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantizing import layers
from torchkiln.passes.quantizing.ranges import Range
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.tracing import Traced
from torchkiln.pipeline.watching import Watched
from torchkiln.runtime.arguments import as_array, complete, flatten
from torchkiln.runtime.module import entry_of
from torchkiln.runtime.shapes import bind_symbols

Arrays = list[np.ndarray]

_MOST_KEPT_BYTES, _MOST_KEPT = 64 << 20, 256


@dataclass
class Calibration:
    ranges: list[Range] = field(default_factory=list)
    # The first batches, with the float model's outputs, to measure the quantized one on.
    kept: list[tuple[Arrays, Arrays]] = field(default_factory=list)


def check_request(batches: Any, options: Options) -> None:
    if options.quantize != "int8":
        raise KilnError("calibration is for the quantization int8. Choose that, or leave it out.")
    is_one = isinstance(batches, str | bytes | Mapping | np.ndarray) or is_torch_tensor(batches)
    if is_one or not isinstance(batches, Iterable):
        raise KilnError(
            "calibration must be an iterable of batches, each a tuple of arguments or a dict of "
            "keywords, as in [(x,) for x in images]."
        )


def calibrate(
    traced: Traced, batches: Iterable[Any], options: Options, progress: Progress
) -> Calibration:
    found, places = Calibration(), list[int]()

    def choose(program: Program, _function: ir.Operation) -> list[Tensor]:
        inputs = [layers.input_of(op) for op in layers.numbered(program)]
        distinct = list(dict.fromkeys(inputs))
        places.extend(map(distinct.index, inputs))
        return distinct

    # Another target fuses as the portable lowering does, and the layers must be the same ones.
    floats = replace(options, quantize=None, precision=None, target="cpu", cpu="host", arch=None)
    floats = replace(floats, portable=options.portable or options.target != "cpu")
    main = replace(traced, references={"main": traced.references["main"]})
    watched, ranges, kept_bytes = Watched(main, IreeBackend(floats), choose), list[Range](), 0
    signature = entry_of(watched.module, "main").signature
    count = 0
    for number, batch in enumerate(batches, 1):
        try:
            for inputs in _pieces(signature, _flat(signature, batch)):
                watched.module.reset()
                outputs, seen = watched.run("main", [x.copy() for x in inputs])
                ranges = ranges or [Range(x.shape[-1]) for x in seen]
                for own, values in zip(ranges, seen):
                    own.add(values)
                kept_bytes += sum(x.nbytes for x in (*inputs, *outputs))
                if not found.kept or (kept_bytes < _MOST_KEPT_BYTES and count < _MOST_KEPT):
                    found.kept.append(([x.copy() for x in inputs], [x.copy() for x in outputs]))
                count += 1
                progress.detail(f"{count} batches")
        except KilnError as error:
            raise KilnError(f"calibration batch {number}: {error}") from None
    if not count:
        raise KilnError("the calibration holds no batches. Give at least one.")
    found.ranges = [ranges[place] for place in places]
    return found


def _flat(signature: Signature, batch: Any) -> Arrays:
    names = [spec.name for spec in signature.inputs]
    if isinstance(batch, Mapping) and batch.keys() <= set(names):
        values = complete(signature, [batch.get(name) for name in names])
    elif isinstance(batch, Mapping):
        values = flatten(signature, (), batch)
    else:
        values = flatten(signature, batch if isinstance(batch, tuple | list) else (batch,), {})
    return [as_array(value, spec) for value, spec in zip(values, signature.inputs)]


def _pieces(signature: Signature, arrays: Sequence[np.ndarray]) -> Iterator[Arrays]:
    """A batch that the module does not take whole is cut into ones of the example's size."""
    examples = {x.input: x.example for x in signature.symbols if x.axis == 0}
    firsts = [examples.get(i, (x.shape or [0])[0]) for i, x in enumerate(signature.inputs)]
    (size, *others), counts = set(firsts) or {0}, {(x.shape or (0,))[0] for x in arrays}
    try:
        bind_symbols(signature, [x.shape for x in arrays])
    except KilnError:
        if size and isinstance(size, int) and not others and len(counts) == 1:
            count = counts.pop()
            if count > size and (examples or count % size == 0):
                yield from ([x[at : at + size] for x in arrays] for at in range(0, count, size))
                return
    yield list(arrays)
