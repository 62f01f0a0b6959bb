"""Recomputing a small map in each workgroup's scratch."""

from functools import partial

from torchkiln.dialect import Map
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise import maps
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.rematerialization import maps_to_repeat

_MOST_ELEMENTS = 8192
_MOST_WORK = 1 << 17


def _is_small(op: Map) -> bool:
    count = sum(type.count for type in op.types)
    return count in range(_MOST_ELEMENTS + 1) and op.work in range(_MOST_WORK + 1)


def rematerialize(launch: CpuLaunch, tensor: Tensor, depth: int = 1) -> None:
    """Recomputes `tensor` in scratch if a small map makes it. `launch.input` then finds it there.

    `depth` maps in a row may be taken in.
    """
    for op in map(maps.with_decays, maps_to_repeat(launch, tensor, depth, _is_small)):
        launch.note(op)
        formulas, results = Formulas(launch, op.body, op.shape), [*map(launch.private, op.results)]
        inner = maps.MapKernel(op, launch, formulas, results)
        launch.preludes.append(partial(inner.emit_inline, next(inner.schedules())))
