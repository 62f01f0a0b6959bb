"""Running the float model on the user's batches, to learn the range of each layer's input."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch_mlir import ir

from torchkiln.common.dtypes import BY_NAME
from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.common.shapes import bind_symbols
from torchkiln.common.signature import Signature
from torchkiln.common.torch_tensors import is_torch_tensor
from torchkiln.driver.outliers import InputRange
from torchkiln.ir.program import Program, body_of, ops_in
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize import layers
from torchkiln.passes.quantize.ranges import ChannelRanges, Statistics
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.progress import Progress
from torchkiln.runtime.call.arguments import as_array, complete, flatten
from torchkiln.runtime.module import entry_of
from torchkiln.verify.instrumentation import Instrumented
from torchkiln.verify.traced import Traced

if TYPE_CHECKING:
    from torchkiln.frontend.huggingface.generation.entry_points import Generator

Arrays = list[np.ndarray]

_MOST_KEPT_BYTES, _MOST_KEPT = 64 << 20, 256
_FEWEST_COUNTED = 1 << 16  # Values, before any is judged to be an outlier.
_log = logging.getLogger("torchkiln")


@dataclass
class Calibration:
    statistics: Statistics = field(default_factory=Statistics)
    # The first batches, with the float model's outputs, to measure the quantized one on.
    kept: list[tuple[Arrays, Arrays]] = field(default_factory=list)
    held_out: list[list[int]] = field(default_factory=list)  # Texts, to measure a decoder on.


def takes_texts(options: Options, generator: "Generator | None") -> bool:
    is_decoder = generator is not None and generator.generation.decoder_start is None
    return is_decoder and options.quantize == "int4-weights"


def check_request(batches: Any, options: Options, generator: "Generator | None") -> None:
    wanted = (
        "batches, each a tuple of arguments or a dict of keywords, as in [(x,) for x in images]"
    )
    if takes_texts(options, generator):
        wanted = "texts, each a string, a list of chat messages or a list of token ids"
    elif generator:
        raise KilnError(
            "with the task generate, calibration is for int4-weights, in a model without an "
            "encoder. Leave it out."
        )
    elif options.quantize != "int8":
        raise KilnError("calibration is for the quantization int8. Choose that, or leave it out.")
    is_one = isinstance(batches, str | bytes | Mapping | np.ndarray) or is_torch_tensor(batches)
    if is_one or not isinstance(batches, Iterable):
        raise KilnError(f"calibration must be an iterable of {wanted}.")


def calibrate(
    traced: Traced, batches: Iterable[Any], options: Options, progress: Progress
) -> Calibration:
    found, places, inputs_seen = Calibration(), list[int](), dict[int, InputRange]()

    def choose(program: Program, function: ir.Operation) -> list[Tensor]:
        inputs = [layers.input_of(op) for op in layers.numbered(program)]
        distinct = list(dict.fromkeys(inputs))
        places.extend(map(distinct.index, inputs))
        specs, reached = (
            program.interface.signatures[0].inputs,
            _arguments_behind(distinct, function),
        )
        floats = (i for i, spec in enumerate(specs) if BY_NAME[spec.dtype].is_float)
        inputs_seen.update({i: InputRange() for i in floats if i in reached})
        return distinct

    # Another target fuses as the portable lowering does, and the layers must be the same ones.
    floats = replace(options, quantize=None, precision=None, target="cpu", cpu="host", arch=None)
    floats = replace(floats, portable=options.portable or options.target != "cpu")
    main = replace(traced, references={"main": traced.references["main"]})
    instrumented, ranges, kept_bytes = (
        Instrumented(main, IreeBackend(floats), choose),
        list[ChannelRanges](),
        0,
    )
    signature = entry_of(instrumented.module, "main").signature
    count = 0
    for number, inputs in _without_outliers(_numbered(signature, batches), inputs_seen):
        with _naming_batch(number):
            instrumented.module.reset()
            outputs, seen = instrumented.run("main", [x.copy() for x in inputs])
        ranges = ranges or [ChannelRanges(x.shape[-1]) for x in seen]
        for own, values in zip(ranges, seen):
            own.add(values)
        kept_bytes += sum(x.nbytes for x in (*inputs, *outputs))
        if not found.kept or (kept_bytes < _MOST_KEPT_BYTES and count < _MOST_KEPT):
            found.kept.append((inputs, [x.copy() for x in outputs]))
        count += 1
        progress.detail(f"{count} batches")
    if not count:
        raise KilnError("the calibration holds no batches. Give at least one.")
    found.statistics = Statistics(
        [ranges[place] for place in places],
        {i: (x.low, x.high) for i, x in inputs_seen.items() if x.low < x.high},
        {i for i, x in inputs_seen.items() if not x.is_finite},
    )
    _tell_of_outliers(signature, inputs_seen)
    return found


def _tell_of_outliers(signature: Signature, ranges: Mapping[int, InputRange]) -> None:
    for position, own in ranges.items():
        if own.clipped:
            _log.warning(
                "torchkiln: calibration left out %d outlying values of '%s'. The module refuses "
                "values well outside %.3g to %.3g.",
                own.clipped,
                signature.inputs[position].name,
                own.low,
                own.high,
            )


def _arguments_behind(tensors: Sequence[Tensor], function: ir.Operation) -> set[int]:
    """Returns the positions of the function's arguments that they are computed from."""
    needed = {tensor.value for tensor in tensors}
    for op in reversed(ops_in(block := body_of(function))):
        if not needed.isdisjoint(op.results):
            needed.update(_operands_within(op))
    return {position for position, x in enumerate(block.arguments) if x in needed}


def _operands_within(op: ir.Operation) -> Iterator[ir.Value]:
    yield from op.operands
    for inner in (x for region in op.regions for block in region.blocks for x in ops_in(block)):
        yield from _operands_within(inner)


@contextlib.contextmanager
def _naming_batch(number: int) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        raise KilnError(f"calibration batch {number}: {error}") from None


def _numbered(signature: Signature, batches: Iterable[Any]) -> Iterator[tuple[int, Arrays]]:
    """Yields each batch with its number, as copies: an iterator may refill the same arrays."""
    for number, batch in enumerate(batches, 1):
        with _naming_batch(number):
            arrays = _flat(signature, batch)
        yield from ((number, [x.copy() for x in piece]) for piece in _pieces(signature, arrays))


def _without_outliers(
    calls: Iterator[tuple[int, Arrays]], ranges: Mapping[int, InputRange]
) -> Iterator[tuple[int, Arrays]]:
    """Clips the outliers in each batch.

    The first few wait until enough values are known to tell one.
    """
    waiting: list[tuple[int, Arrays]] = []
    counted = 0
    for call in itertools.chain(calls, [None]):
        if call:
            waiting.append(call)
            counted += sum(x.size for x in call[1])
            for position, own in ranges.items():
                own.count(call[1][position])
        if call is None or not ranges or counted >= _FEWEST_COUNTED:
            for number, inputs in waiting:
                yield (
                    number,
                    [ranges[i].admit(x) if i in ranges else x for i, x in enumerate(inputs)],
                )
            waiting.clear()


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
    """Yields the batch, cut into pieces of the example's size if the module does not take it
    whole.
    """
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
