"""Copies of views, such as transposes and pixel shuffles.

A thread moves a brick: the smallest block of elements that is whole vectors both where it is read
and where it is written. It rearranges them in its registers.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_mlir import ir

from torchkiln.analysis.layout import Layout
from torchkiln.dialect import Concat
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, is_equal, unravel
from torchkiln.ir.sizes import Size, ceil_div, divide_exactly, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import WIDEST, join, load_aligned, split, store_aligned
from torchkiln.lowering.kernels.control import either, if_below, loop
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory

_MOST_ELEMENTS = 128  # In a brick.
_BRICKS_ALONG_SOURCE = 4  # That neighbouring threads take, so that their reads fill sectors.


class _Axis(NamedTuple):
    size: Size
    strides: tuple[Size, Size]  # In the source and the target.


@dataclass(frozen=True)
class CopySchedule:
    load_lanes: int
    store_lanes: int


def match_copy(source: Tensor, result: Tensor, launch: GpuLaunch) -> "BrickCopy":
    return BrickCopy(launch, "copy", launch.input(source), launch.temporary(result.type, result))


def match_view(op: View, launch: GpuLaunch) -> "BrickCopy | None":
    return None if 0 in op.type.shape else match_copy(op.result, op.result, launch)


def plan_concat(op: Concat, launch: GpuLaunch) -> Plan | None:
    written: Plan | None = None
    start: Size = 0
    for position, piece in enumerate(() if 0 in op.type.shape else op.inputs, 1):
        own = launch.another()
        own.written_so_far, own.is_last_writer = written, position == len(op.inputs)
        source, whole = own.input(piece), own.writing(op.type, op.result)
        part = whole.layout.sliced(op.axis, start, piece.shape[op.axis], 1)
        assert part
        copy = BrickCopy(own, "concat", source, Operand(whole.binding, whole.dtype, part))
        written = copy.emit(copy.schedules()[0])
        start += piece.shape[op.axis]
    return written


def _common_axes(source: Layout, target: Layout) -> list[_Axis]:
    """Returns the axes of a copy, and merges the neighbours that are contiguous on both sides.

    Each of the target's axes must be one run.
    """
    axes: list[_Axis] = []
    for axis, runs in enumerate(source.axes):
        for position, run in enumerate(runs):
            inner = product(later.size for later in runs[position + 1 :])
            strides = (run.stride, inner * (target.stride(axis) or 0))
            if axes and axes[-1].strides == tuple(run.size * stride for stride in strides):
                axes[-1] = _Axis(axes[-1].size * run.size, strides)
            else:
                axes.append(_Axis(run.size, strides))
    return axes


def _vector_extents(axes: Sequence[_Axis], side: int, lanes: int) -> dict[int, int] | None:
    """Returns the extents of a block that is contiguous on one side, and a whole number of
    vectors.
    """
    extents, span = dict[int, int](), 1
    while span % lanes:
        axis = next((i for i, x in enumerate(axes) if x.strides[side] == span), None)
        if axis is None or axis in extents:
            return None
        size, wanted = axes[axis].size, lanes // math.gcd(span, lanes)
        extents[axis] = size if isinstance(size, int) and size % wanted else wanted
        span *= extents[axis]
    return extents


class _Brick(NamedTuple):
    extents: tuple[int, ...]
    lanes: tuple[int, int]  # Of a load and of a store.
    # Dynamic sizes, each with what it must be a multiple of.
    doubts: tuple[tuple[Size, int], ...] = ()


def _brick(axes: Sequence[_Axis], offsets: Sequence[Size], lanes: tuple[int, int]) -> _Brick | None:
    extents, needs = [1] * len(axes), list(zip(offsets, lanes))
    for side, width in enumerate(lanes):
        if (own := _vector_extents(axes, side, width)) is None:
            return None
        needs += [(x.strides[side], width) for i, x in enumerate(axes) if i not in own]
        extents = [math.lcm(old, own.get(i, 1)) for i, old in enumerate(extents)]
    needs += [(axis.size, extent) for axis, extent in zip(axes, extents)]
    doubts = [(size, factor) for size, factor in needs if divide_exactly(size, factor) is None]
    if math.prod(extents) > _MOST_ELEMENTS or any(isinstance(size, int) for size, _ in doubts):
        return None
    return _Brick(tuple(extents), lanes, tuple(dict.fromkeys(doubts)))


class BrickCopy(Family[CopySchedule]):
    NAME = "copy"

    def __init__(self, launch: GpuLaunch, name: str, source: Operand, target: Operand) -> None:
        self.launch, self.name, self.source, self.target = launch, name, source, target
        self.axes = _common_axes(source.layout, target.layout)
        self.offsets = (source.layout.offset, target.layout.offset)

    def schedules(self) -> list[CopySchedule]:
        most = min(WIDEST // self.source.dtype.bytes, self.launch.gpu.most_lanes)
        pairs = itertools.product([lanes for lanes in (16, 8, 4, 2, 1) if lanes <= most], repeat=2)
        legal = [(x, y) for x, y in pairs if _brick(self.axes, self.offsets, (x, y))]
        return [CopySchedule(*x) for x in sorted(legal, key=lambda x: (-min(x), -sum(x)))]

    def emit(self, schedule: CopySchedule) -> Plan:
        launch, source, target = self.launch, self.source, self.target
        axes, offsets = self.axes, self.offsets
        brick = _brick(axes, offsets, (schedule.load_lanes, schedule.store_lanes))
        assert brick
        single, count = _Brick((1,) * len(axes), (1, 1)), product(axis.size for axis in axes)
        each = math.prod(brick.extents)
        launch.threads = 128
        launch.note(target.layout)

        def move_all(kernel: Kernel, shape: _Brick) -> list[ir.Value]:
            """Moves a block's elements, of which there are as many whatever the shape of a
            brick.
            """
            total = launch.threads * each // math.prod(shape.extents)
            memories = [kernel[operand].memory for operand in (source, target)]
            for first in loop(0, total, launch.threads):
                number = kernel.place[0] * total + first + thread_number()
                for _ in if_below(number, kernel.size(count) // math.prod(shape.extents)):
                    _move(
                        kernel, axes, shape, memories, _corner(kernel, axes, shape, offsets, number)
                    )
            return []

        def body(kernel: Kernel) -> None:
            if not brick.doubts:
                move_all(kernel, brick)
                return
            remainders = sum(kernel.size(size) % factor for size, factor in brick.doubts)
            either(
                is_equal(remainders, 0),
                lambda: move_all(kernel, brick),
                lambda: move_all(kernel, single),
            )

        return Plan(self.name, launch, [ceil_div(count, launch.threads * each)], body)


def _corner(
    kernel: Kernel, axes: Sequence[_Axis], brick: _Brick, offsets: Sequence[Size], number: Index
) -> list[Index]:
    """Returns where a brick starts on each side.

    Bricks go in the target's order, but for the last few.
    """
    steps = [
        _Axis(axis.size // extent, (axis.strides[0] * extent, axis.strides[1] * extent))
        for axis, extent in zip(axes, brick.extents)
    ]
    along_source = [i for i, axis in enumerate(axes[:-1]) if axis.strides[0] == 1]
    for i in along_source[:1]:
        if isinstance(size := steps[i].size, int):
            few, strides = math.gcd(size, _BRICKS_ALONG_SOURCE), steps[i].strides
            steps[i] = _Axis(size // few, (strides[0] * few, strides[1] * few))
            steps.append(_Axis(few, strides))
    place = unravel(number, [kernel.size(step.size) for step in steps])
    return [
        sum((at * kernel.size(x.strides[side]) for at, x in zip(place, steps)), kernel.size(offset))
        for side, offset in enumerate(offsets)
    ]


def _move(
    kernel: Kernel,
    axes: Sequence[_Axis],
    brick: _Brick,
    memories: Sequence[Memory],
    corner: Sequence[Index],
) -> None:
    def vectors(side: int) -> Iterator[tuple[Index, list[tuple[int, ...]]]]:
        """Yields each vector's offset, and its elements' places in the brick."""
        lanes = brick.lanes[side]
        inner = list(_vector_extents(axes, side, lanes) or ())
        order = [i for i in range(len(axes)) if i not in inner] + inner[::-1]
        places = sorted(
            itertools.product(*map(range, brick.extents)), key=lambda at: [at[i] for i in order]
        )
        for start in range(0, len(places), lanes):
            distance = sum(at * axis.strides[side] for at, axis in zip(places[start], axes))
            yield corner[side] + kernel.size(distance), places[start : start + lanes]

    elements: dict[tuple[int, ...], Scalar] = {}
    for offset, places in vectors(0):
        elements.update(
            zip(places, split(load_aligned(memories[0], offset, len(places)), len(places)))
        )
    for offset, places in vectors(1):
        store_aligned(memories[1], offset, join([elements[at] for at in places]), len(places))
