"""A `kiln.map`, in vectors of up to 16 bytes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torchkiln.dialect import Map
from torchkiln.dialect.scalar import LOOKUP, contains, walk
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.lowering.gpu.copies import match_copy
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.reductions import Reduction
from torchkiln.lowering.gpu.vectors import Width, vector_steps
from torchkiln.lowering.gpu.widths import at_width, own_vectors
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.formulas import Formulas, Results
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_LARGEST_WIDE_FORMULA = 100  # Nodes. A longer one is bound by arithmetic, and short of registers.


def grouped_formulas(op: Map, launch: GpuLaunch) -> tuple[Formulas, bool]:
    """Binds a map's inputs. Also returns whether vectors lie along its reduction."""
    formulas = Formulas(launch, op.body, op.shape)
    axes = [axis for axis, size in enumerate(op.shape) if size != 1]
    kept, reduced = ([x for x in axes if (x in op.axes) == which] for which in (False, True))
    # Vectors lie along the last group.
    along_reduction = not kept or axes[-1] in op.axes
    formulas.groups = (
        [axes] if not op.axes else [kept, reduced] if along_reduction else [reduced, kept]
    )
    return formulas, along_reduction


def match(op: Map, launch: GpuLaunch) -> Family[Any] | None:
    if all(0 in type.shape for type in op.types):
        return None
    if op.copied:
        return match_copy(op.copied, op.result, launch)
    formulas, along_reduction = grouped_formulas(op, launch)
    results = Results(op, formulas, [launch.output(result) for result in op.results])
    width = _width(op, launch, formulas, results)
    launch.note(width)
    if op.axes:
        return Reduction(op, launch, formulas, results, width, along_reduction)
    return _Elementwise(op, launch, results, width)


@dataclass(frozen=True)
class VectorSchedule:
    lanes: int


@dataclass
class _Elementwise(Family[VectorSchedule]):
    NAME = "map"

    op: Map
    launch: GpuLaunch
    results: Results
    widest: Width

    def schedules(self) -> list[VectorSchedule]:
        return [VectorSchedule(self.widest.lanes), VectorSchedule(1)]

    def emit(self, schedule: VectorSchedule) -> Plan:
        width, count = self.widest if schedule.lanes > 1 else Width(1), product(self.op.shape)

        def body(kernel: Kernel) -> None:
            for flat in own_vectors(kernel, self.launch.threads, width, count):
                self.results.store(kernel, [flat], None, {}, whole=True)

        grid = [ceil_div(count, self.launch.threads * width.lanes)]
        return Plan(self.op.label, self.launch, grid, partial(at_width, width=width, body=body))


def _width(op: Map, launch: GpuLaunch, formulas: Formulas, results: Results) -> Width:
    if contains(op.body, LOOKUP) or len(list(walk(op.body))) > _LARGEST_WIDE_FORMULA:
        return Width(1)
    streams = [*formulas.streams(), *(x for x in results.outputs if x.layout.stride(-1) == 1)]
    sizes = [product(op.shape[axis] for axis in formulas.groups[-1])]
    sizes += [size for x in streams for size in vector_steps(x.layout)]
    # A vector must not straddle the end of what is broadcast.
    last_runs = (layout.grouped(formulas.groups).axes[-1] for layout in formulas.layouts)
    sizes += [runs[-1].size for runs in last_runs if runs and runs[-1].stride in (0, 1)]
    return Width.dividing(sizes, launch.lanes_for([x.dtype for x in streams] or [op.type.dtype]))
