"""Where a view's elements lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch_mlir import ir

from torchkiln.dialect import Blank, Broadcast, Insert, Reshape, Slice, Transpose, build, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.movement import View
from torchkiln.ir.sizes import Shape, Size, divide_exactly, product
from torchkiln.ir.tensor import Tensor

Groups = Sequence[Sequence[int]]


class Run(NamedTuple):
    size: Size
    stride: Size


Axis = tuple[Run, ...]


def merged(runs: Sequence[Run]) -> Axis:
    result: list[Run] = []
    for run in runs:
        if result and result[-1].stride == run.size * run.stride:
            result[-1] = Run(result[-1].size * run.size, run.stride)
        elif run.size != 1:
            result.append(run)
    return tuple(result)


@dataclass(frozen=True)
class Layout:
    """The strides of a tensor's axes, where one axis may consist of several runs, outermost first.

    With runs, a reshape of a transpose or of a broadcast needs no copy either.
    """

    axes: tuple[Axis, ...]
    offset: Size = 0

    @staticmethod
    def contiguous(shape: Shape) -> Layout:
        return Layout(
            tuple(merged([Run(size, product(shape[i + 1 :]))]) for i, size in enumerate(shape))
        )

    @staticmethod
    def counting(shape: Shape, axis: int) -> Layout:
        """Returns the layout whose offset is the position along `axis`."""
        return Layout(tuple(merged([Run(size, int(i == axis))]) for i, size in enumerate(shape)))

    def stride(self, axis: int) -> Size | None:
        """Returns an axis's stride, or None if it is several runs.

        An axis of size 1 counts as contiguous.
        """
        runs = self.axes[axis]
        return None if len(runs) > 1 else runs[0].stride if runs else 1

    def starts_rows_at_multiples(self, unit: int) -> bool:
        strides = (run.stride for axis in self.axes[:-1] for run in axis)
        return all(size % unit == 0 for size in (self.offset, *strides))

    def grouped(self, groups: Groups) -> Layout:
        axes = (merged([run for axis in group for run in self.axes[axis]]) for group in groups)
        return Layout(tuple(axes), self.offset)

    def transposed(self, order: Sequence[int]) -> Layout:
        return self.grouped([[axis] for axis in order])

    def broadcast(self, shape: Shape) -> Layout:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return Layout(
            tuple(runs or merged([Run(size, 0)]) for runs, size in zip(axes, shape)), self.offset
        )

    def sliced(self, axis: int, start: Size, count: Size, step: int) -> Layout | None:
        outer, *inner = self.axes[axis] or (Run(1, 1),)
        each = product(run.size for run in inner)
        first, taken = (divide_exactly(x, each) if inner else x for x in (start, count))
        if first is None or taken is None or (inner and step != 1):
            return None
        runs = merged([Run(taken, outer.stride * step), *inner])
        axes = (*self.axes[:axis], runs, *self.axes[axis + 1 :])
        return Layout(axes, self.offset + first * outer.stride)

    def reshaped(self, shape: Shape) -> Layout | None:
        runs = list(merged([run for axis in self.axes for run in axis]))
        if not runs or 0 in shape or (len(runs) == 1 and runs[0].stride == 1):
            return Layout(Layout.contiguous(shape).axes, self.offset)
        axes: list[Axis] = []
        for size in reversed(shape):
            taken: list[Run] = []
            while size != 1:
                if not runs:
                    return None
                run = runs.pop()
                if (rest := divide_exactly(size, run.size)) is None:
                    if (outer := divide_exactly(run.size, size)) is None:
                        return None
                    runs.append(Run(outer, run.stride * size))
                    run, rest = Run(size, run.stride), 1
                taken.insert(0, run)
                size = rest
            axes.insert(0, tuple(taken))
        return None if runs else Layout(tuple(axes), self.offset)


def _through(layout: Layout, view: View) -> Layout | None:
    match view:
        case Transpose():
            return layout.transposed(view.order)
        case Broadcast():
            return layout.broadcast(view.type.shape)
        case Slice():
            return layout.sliced(view.axis, view.start, view.type.shape[view.axis], view.step)
    return layout.reshaped(view.type.shape)


def locate(tensor: Tensor) -> tuple[Tensor, Layout]:
    """Returns the stored tensor behind a chain of views, and the view's layout in it."""
    if view := producer(tensor, View):
        stored, layout = locate(view.input)
        if seen := _through(layout, view):
            return stored, seen
        return view.input, _through(Layout.contiguous(view.input.shape), view) or Layout(())
    return tensor, Layout.contiguous(tensor.shape)


def slot_of(op: Insert) -> Layout:
    """Returns where an insert's piece lies in its result."""
    whole = Layout.contiguous(op.type.shape)
    return cast(Layout, whole.sliced(op.axis, op.start, op.piece.shape[op.axis], 1))


def _inserting(piece: Tensor, made_at: ir.Operation) -> Insert | None:
    """Returns the insert that alone reads `piece`, if its destination is there by then."""
    insert = as_kind(piece.readers[0], Insert) if len(piece.readers) == 1 else None
    if insert is None or insert.piece != piece or insert.origin.block != made_at.block:
        return None
    earlier = insert.destination.op
    is_there = earlier is None or earlier.name == Blank.NAME or earlier.is_before_in_block(made_at)
    return insert if is_there else None


def destination(result: Tensor, lanes: int) -> tuple[Tensor, Layout]:
    """Follows a result through the views and the insert that alone read it.

    Returns the tensor at the end of that chain, and the result's layout within it.
    """
    chain: list[View] = []
    end = result
    while len(readers := end.readers) == 1 and (
        view := as_kind(readers[0], Reshape) or as_kind(readers[0], Transpose)
    ):
        chain.append(view)
        end = view.result
    insert = _inserting(end, result.op)
    layout: Layout | None = slot_of(insert) if insert else Layout.contiguous(end.shape)
    end = insert.result if insert else end
    for step in reversed(chain):
        if layout and isinstance(step, Transpose):
            layout = layout.transposed(build.inverse(step.order))
        elif layout:
            layout = layout.reshaped(step.input.shape)
    if layout and end != result and result.rank:
        last = [axis for axis in layout.axes if axis][-1:]
        inner = last[0][-1] if last else Run(1, 1)
        # Scattered stores pay only for a few channels, or where a copy would move little at a time.
        few = (
            isinstance(count := result.shape[-1], int)
            and count <= 4 * lanes
            and len(layout.axes[-1]) > 1
        )
        if inner.stride == 1 or few:
            return end, layout
    return result, Layout.contiguous(result.shape)


def heads_sharing(*layouts: Layout) -> int:
    """Returns how many neighbours along the first axis see the same elements, in every layout."""
    lasts = [layout.axes[0][-1] for layout in layouts if layout.axes[0]]
    repeats = (x.size if x.stride == 0 and isinstance(x.size, int) else 1 for x in lasts)
    return math.gcd(*repeats) or 1
