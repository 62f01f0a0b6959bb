"""Scatter in place, with the same result at each run.

Where the rows are distinct, a thread takes one element. Otherwise it takes a column, and goes
through the updates in order. If equal rows are adjacent, it takes only a segment of the updates.
A segment's first run may have begun earlier, so its total is left to a further kernel, which
scatters those totals in the same way.
"""

from collections.abc import Callable
from functools import partial

from torchkiln.dialect import Scatter
from torchkiln.dialect.scalar import Scalar, combine, select
from torchkiln.ir.index import Index, minimum, unravel
from torchkiln.ir.sizes import Size, ceil_div
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.threads import THREADS, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS
from torchkiln.lowering.kernels.control import branch, fold, if_below, if_within, loop, when
from torchkiln.lowering.kernels.family import at_least_if_dynamic
from torchkiln.lowering.kernels.formulas import Point
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan, PlanResult, Source
from torchkiln.lowering.kernels.prologues import Prologue, fusable_map
from torchkiln.lowering.kernels.vectors import ALWAYS

_SEGMENT = 32
_LEAST_DYNAMIC_COUNT = 1 << 15  # The example may be far smaller than real inputs.

_Updates = Callable[[Kernel, Index, Index], Scalar]  # By update and column.


def _updates(op: Scatter, launch: GpuLaunch, source: Source) -> _Updates:
    if source is op.updates and fusable_map(op, op.updates):
        prologue = Prologue(launch, op.updates)
        return lambda kernel, *at: prologue.load(kernel, [Point(at)])[0].reinterpreted(
            op.type.dtype
        )
    stored = launch.input(source)
    return lambda kernel, *at: kernel[stored].element(at)


def _merge(
    op: Scatter, kernel: Kernel, target: Operand, row: Scalar, column: Index, new: Scalar
) -> None:
    buffer = kernel[target]
    for inside in if_within(kernel.vectors, row, kernel.size(op.destination.shape[0])):
        place = buffer.at.offset([inside, column])
        buffer.memory.store_element(
            place, op.merge(buffer.memory.element(place), new).to(target.dtype)
        )


def _each_thread(
    launch: GpuLaunch, count: Size, width: Size, work: Callable[[Kernel, Index, Index], None]
) -> Plan:
    def body(kernel: Kernel) -> None:
        number = kernel.place[0] * THREADS + thread_number()
        for _ in if_below(number, kernel.size(count * width)):
            work(kernel, *unravel(number, [kernel.size(count), kernel.size(width)]))

    return Plan("scatter", launch, [ceil_div(count * width, THREADS)], body)


def _by_segments(
    op: Scatter, launch: GpuLaunch, destination: Source, source: Source, stride: int
) -> Plan:
    """Builds the kernel for one level, where update i goes to the row of update `i * stride`."""
    target, rows = launch.updating(destination, None), launch.input(op.rows)
    (count, width), updates = source.type.shape, _updates(op, launch, source)
    segments = ceil_div(count, _SEGMENT)
    firsts = launch.temporary(TensorType((segments, width), op.type.dtype.widened))
    launch.note(stride)

    def work(kernel: Kernel, segment: Index, column: Index) -> None:
        def update(at: Index) -> list[Scalar]:
            return [kernel[rows].element([at * stride]), updates(kernel, at, column).widened()]

        def flush(is_first: Scalar, row: Scalar, total: Scalar) -> None:
            place = kernel[firsts].at.offset([segment, column])
            save = partial(kernel[firsts].memory.store_element, place, total)
            branch(SCALARS, is_first, save, partial(_merge, op, kernel, target, row, column, total))

        def turn(at: Index, carried: list[Scalar]) -> list[Scalar]:
            (is_first, row, total), (following, new) = carried, SCALARS.evaluate(update(at))
            goes_on = SCALARS.now(following.equals(row))
            with when(SCALARS.number(~goes_on)):
                flush(is_first, row, total)
            merged = (
                new if op.kind == "replace" else select(goes_on, combine(op.kind, total, new), new)
            )
            return [is_first & goes_on, following, merged]

        start = segment * _SEGMENT
        turns = start + 1, minimum(start + _SEGMENT, kernel.size(count)), 1
        flush(*fold(SCALARS, turns, [ALWAYS, *update(start)], turn))

    return _each_thread(launch, segments, width, work)


def plan(op: Scatter, launch: GpuLaunch) -> Plan:
    destination: Source = op.destination
    source: Source = op.updates
    stride, many = 1, at_least_if_dynamic(op.rows.shape[0], _LEAST_DYNAMIC_COUNT)
    while op.grouped and many > stride * _SEGMENT:
        destination = _by_segments(op, launch.another(), destination, source, stride)
        source, stride = PlanResult(destination, 1), stride * _SEGMENT
    target, rows = launch.updating(destination, op.result), launch.input(op.rows)
    (count, width), updates = source.type.shape, _updates(op, launch, source)
    launch.note(stride)

    def work(kernel: Kernel, own: Index, column: Index) -> None:
        for at in [own] if op.distinct else loop(0, kernel.size(count)):
            row = kernel[rows].element([at * stride])
            _merge(op, kernel, target, row, column, updates(kernel, at, column))

    return _each_thread(launch, count if op.distinct else 1, width, work)
