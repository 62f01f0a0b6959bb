"""Rematerialization: each workgroup of a kernel recomputes a small map, to save its dispatch."""

from functools import partial

from torchkiln.analysis.layout import locate
from torchkiln.analysis.views import is_scattered_into, readers_through_views
from torchkiln.dialect import Map, producer
from torchkiln.dialect.scalar import tensors_in
from torchkiln.ir.sizes import static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise import maps
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.formulas import Formulas

_MOST_ELEMENTS = 8192
_MOST_WORK = 1 << 17
_MOST_TENSORS = 8


def _is_worth_repeating(op: Map, reader_kind: str) -> bool:
    if static(op.shape) is None or 0 in op.shape or op.stored:
        return False
    tensors = tensors_in(op.body)
    readers = (reader for result in op.results for reader in readers_through_views(result))
    return (
        sum(type.count for type in op.types) in range(_MOST_ELEMENTS + 1)
        and op.work in range(_MOST_WORK + 1)
        and len(tensors) <= _MOST_TENSORS
        and not any(map(is_scattered_into, tensors))
        and all(reader.name == reader_kind for reader in readers)
    )


def rematerialize(launch: CpuLaunch, tensor: Tensor, depth: int = 1) -> None:
    """Recomputes `tensor` in scratch if a small map makes it. `launch.input` then finds it there.

    `depth` maps in a row may be taken in.
    """
    _take_in(launch, tensor, launch.op.NAME, depth)


def _take_in(launch: CpuLaunch, tensor: Tensor, reader_kind: str, depth: int) -> None:
    stored = locate(tensor)[0]
    op = producer(stored, Map)
    if op is None or launch.is_private(stored) or not _is_worth_repeating(op, reader_kind):
        return
    for earlier in tensors_in(op.body) if depth > 1 else ():
        if len(locate(earlier)[0].readers) == 1:
            _take_in(launch, earlier, Map.NAME, depth - 1)
    launch.note(op := maps.with_decays(op))
    formulas, results = Formulas(launch, op.body, op.shape), [*map(launch.private, op.results)]
    inner = maps.MapKernel(op, launch, formulas, results)
    launch.preludes.append(partial(inner.emit_inline, next(inner.schedules())))
