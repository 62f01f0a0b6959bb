"""Copies of views. One that changes the innermost axis transposes blocks in registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchkiln.analysis.layout import Layout, locate, merged, slot_of
from torchkiln.dialect import Insert, Map
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import READ, Scalar
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import Size, ceil_div, product, round_up
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise import maps
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Buffer

_MOST_INTERLEAVED = 4


@dataclass(frozen=True)
class TransposeSchedule:
    block_outer: int
    block_a: int  # A multiple of the vector width.


def match_map(op: Map, launch: CpuLaunch) -> Family[Any]:
    whole = Layout.contiguous(op.type.shape)
    transpose = _match_transpose(op.copied, op.result, whole, launch) if op.copied else None
    return transpose or maps.match(op, launch)


def match_view(op: View, launch: CpuLaunch) -> Family[Any] | None:
    if 0 in op.type.shape:
        return None
    return _copy(op.result, op.result, Layout.contiguous(op.type.shape), launch)


def match_insert(op: Insert, launch: CpuLaunch) -> Family[Any]:
    """Copies a piece of a concatenation that no kernel has stored in its place."""
    return _copy(op.piece, op.result, slot_of(op), launch)


def _match_transpose(
    view: Tensor, result: Tensor, place: Layout, launch: CpuLaunch
) -> "TransposeKernel | None":
    runs = merged([run for axis in locate(view)[1].axes for run in axis])
    unit = [position for position, run in enumerate(runs[:-1]) if run.stride == 1]
    if not unit or runs[-1].stride in (0, 1):
        return None
    last, shape = len(runs) - 1, tuple(run.size for run in runs)
    groups = [[axis for axis in range(last) if axis != unit[-1]], [unit[-1]], [last]]
    if (placed := place.reshaped(shape)) is None or placed.stride(-1) != 1:
        return None
    found, target = launch.input(view), launch.storing(result, placed.grouped(groups))
    layout = Layout(tuple((run,) for run in runs), found.layout.offset)
    source = Operand(found.binding, found.dtype, layout.grouped(groups))
    sizes = (product(shape[axis] for axis in group) for group in groups)
    return TransposeKernel(launch, source, target, *sizes)


@dataclass
class TransposeKernel(Family[TransposeSchedule]):
    """A copy of `[outer, a, b]`. The source is contiguous along a, and the target along b."""

    NAME = "transpose"

    launch: CpuLaunch
    source: Operand
    target: Operand
    outer: Size
    a_size: Size
    b_size: Size

    def schedules(self) -> Iterator[TransposeSchedule]:
        machine, plane = self.launch.machine, self.a_size * self.b_size
        usual = max(
            machine.least_task_elements, estimated(self.outer * plane) // machine.most_tasks
        )
        for share in (usual, usual * 4, usual // 4):
            block_a = round_up(ceil_div(share, estimated(self.b_size)), machine.lanes)
            yield TransposeSchedule(max(1, share // estimated(plane)), block_a)

    def emit(self, schedule: TransposeSchedule) -> Plan:
        source, target, launch, lanes = (
            self.source,
            self.target,
            self.launch,
            self.launch.machine.lanes,
        )
        outer, a_size, b_size = self.outer, self.a_size, self.b_size
        block_outer, block_a = schedule.block_outer, schedule.block_a
        few_b = b_size in range(_MOST_INTERLEAVED + 1) and target.layout.stride(1) == b_size
        few_a = a_size in range(_MOST_INTERLEAVED + 1) and source.layout.stride(2) == a_size
        move = _interleave if few_b else _deinterleave if few_a else _transpose_block

        def body(kernel: Kernel) -> None:
            first, start = kernel.place[0] * block_outer, kernel.place[1] * block_a
            sizes = kernel.size(a_size), kernel.size(b_size)
            for index in loop(first, minimum(first + block_outer, kernel.size(outer))):
                for a in loop(start, minimum(start + block_a, sizes[0]), lanes):
                    for b in loop(0, sizes[1], lanes):
                        move(kernel[source], kernel[target], (index, a, b), *sizes)

        grid = [ceil_div(outer, block_outer), ceil_div(a_size, block_a)]
        return Plan("transpose", launch, grid, body)


def _copy(view: Tensor, result: Tensor, place: Layout, launch: CpuLaunch) -> Family[Any]:
    if found := _match_transpose(view, result, place, launch):
        return found
    body = (Scalar(READ, (), view.dtype, view),)
    copy = Map(shape=view.shape, label="copy", body=body, types=(view.type,))
    formulas = Formulas(launch, body, copy.shape)
    return maps.MapKernel(copy, launch, formulas, [launch.storing(result, place)])


def _transpose_block(
    source: Buffer, target: Buffer, at: tuple[Index, ...], a_size: Index, b_size: Index
) -> None:
    vectors, (index, a, b) = source.memory.vectors, at
    a_mask, b_mask = vectors.tail_mask(a, a_size), vectors.tail_mask(b, b_size)
    rows = [b + i if b_mask is None else minimum(b + i, b_size - 1) for i in range(vectors.lanes)]
    columns = vectors.transpose([source.load([index, a, row], a_mask, 1) for row in rows])
    for i, column in enumerate(columns):
        for _ in if_below(a + i, a_size, is_certain=a_mask is None):
            target.store([index, a + i, b], column, b_mask)


def _interleave(
    source: Buffer, target: Buffer, at: tuple[Index, ...], a_size: Index, ways: Index
) -> None:
    assert isinstance(ways, int)
    vectors, (index, a, _) = source.memory.vectors, at
    lanes, mask = vectors.lanes, vectors.tail_mask(a, a_size)
    planes = [source.load([index, a, way], mask, 1) for way in range(ways)]
    for start in range(0, ways * lanes, lanes):
        mixed = vectors.pick(
            planes, [i % ways * lanes + i // ways for i in range(start, start + lanes)]
        )
        part = None if mask is None else vectors.mask((a_size - a) * ways - start)
        target.memory.store(target.at.offset([index, a, 0]) + start, mixed, part)


def _deinterleave(
    source: Buffer, target: Buffer, at: tuple[Index, ...], ways: Index, b_size: Index
) -> None:
    assert isinstance(ways, int)
    vectors, (index, _, b) = source.memory.vectors, at
    lanes, mask = vectors.lanes, vectors.tail_mask(b, b_size)
    mixed = [
        source.memory.load(
            source.at.offset([index, 0, b]) + start,
            None if mask is None else vectors.mask((b_size - b) * ways - start),
        )
        for start in range(0, ways * lanes, lanes)
    ]
    for way in range(ways):
        target.store([index, way, b], vectors.pick(mixed, range(way, ways * lanes, ways)), mask)
