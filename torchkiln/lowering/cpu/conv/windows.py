"""Depthwise convolution and pooling: vectors along the channels, a few pixels at a time.

Neighbouring windows overlap, so each loaded vector serves every output that covers it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchkiln.dialect import Conv, Pool, build
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar, combine, identity_of, number, select
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size, ceil_div, largest_divisor, product, static
from torchkiln.lowering.cpu.conv.patches import (
    has_contiguous_channels,
    inside,
    origin_of,
    patch_extents,
)
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import branch, fold, loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Epilogue, Point, each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import Mask

_MOST_UNROLLED_TAPS = 31  # Along the last axis. A wider window loops over its taps.
_MOST_SPAN = 8
_LEAST_WORK = 1 << 16


# From a position on the outer spatial axes, the vector at each position along the last one.
Lines = Callable[[list[Index]], Callable[[Index], Scalar]]


@dataclass(frozen=True)
class WindowSchedule:
    span: int  # Neighbouring outputs that are computed together.
    unrolls_taps: bool  # Along the window's last axis.
    block_rows: int = 1  # Lines of the result in one task.
    splits_interior: bool = False  # Windows that touch no padding get code without its tests.


def is_depthwise(op: Conv) -> bool:
    return op.groups > 1 and op.weight.shape[-2:] == (1, op.groups)


class Slide:
    """Computes `span` neighbouring outputs of a window at a time, and stores them."""

    def __init__(self, op: Conv | Pool, launch: CpuLaunch, schedule: WindowSchedule) -> None:
        self.op, self.window, self.span = op, static_window(op), schedule.span
        self.unrolled = self.window[-1] if schedule.unrolls_taps else 1
        self.kind = op.kind if isinstance(op, Pool) else "sum"
        self.dtype = accumulator_dtype(op.input.dtype)
        self.neutral = number(identity_of(self.kind, self.dtype), self.dtype)
        self.padding, self.weights = self.neutral, None
        if isinstance(op, Conv):
            taps = build.reshape(op.weight, (math.prod(self.window), op.groups))
            self.padding = number(op.fill, self.dtype)
            self.weights = launch.input(taps, has_contiguous_channels)
        self.epilogue = Epilogue(launch, op, each_axis(op.type.rank))

    def run(
        self,
        kernel: Kernel,
        lines: Lines,
        origin: Sequence[Index],
        position: Sequence[Index],
        mask: Mask,
    ) -> None:
        """Stores the outputs from `position` on. The first one's window starts at `origin`."""
        *outer, x, channel = position
        width = kernel.size(self.op.type.shape[-2])
        even = isinstance(width, int) and width % self.span == 0
        points = []
        for i, total in enumerate(self._accumulate(kernel, lines, origin, channel, mask)):
            below = None if even or i == 0 else (x + i, width)
            at = x + i if below is None else minimum(x + i, width - 1)
            points.append(Point([*outer, at, channel], mask, [total], below))
        self.epilogue.store_each(kernel, points)

    def _accumulate(
        self, kernel: Kernel, lines: Lines, origin: Sequence[Index], channel: Index, mask: Mask
    ) -> list[Scalar]:
        op, vectors, span = self.op, kernel.vectors, self.span
        stride, dilation = op.stride[-1], op.dilation[-1]
        unrolled = self.unrolled
        looped = [*self.window[:-1], self.window[-1] // unrolled]
        shifts = {i * stride + tap * dilation for i in range(span) for tap in range(unrolled)}

        def turn(step: Index, accs: list[Scalar]) -> list[Scalar]:
            geometry = zip(origin, unravel(step, looped), op.dilation)
            *outer, start = (first + tap * distance for first, tap, distance in geometry)
            line = lines(outer)
            if self.weights is not None:
                places = ([step * unrolled + tap, channel] for tap in range(unrolled))
                factors = vectors.evaluate(
                    [kernel[self.weights].load(place, mask).to(self.dtype) for place in places]
                )
            for shift in sorted(shifts):
                value = vectors.now(line(start + shift))
                for i in range(span):
                    tap, between = divmod(shift - i * stride, dilation)
                    if not between and 0 <= tap < unrolled:
                        accs[i] = (
                            combine(self.kind, accs[i], value)
                            if self.weights is None
                            else vectors.fma(value, factors[tap], accs[i])
                        )
            return accs

        return fold(vectors, (0, math.prod(looped), 1), [self.neutral] * span, turn)


def static_window(op: Conv | Pool) -> tuple[int, ...]:
    if (window := static(op.window)) is None:
        raise NoMatch("its window is dynamic")
    if 0 in op.input.shape:
        raise NoMatch("its input is empty")
    return window


def match_depthwise(op: Conv, launch: CpuLaunch) -> "SlidingWindow | None":
    return SlidingWindow(op, launch) if is_depthwise(op) else None


class SlidingWindow(Family[WindowSchedule]):
    NAME = "window"

    def __init__(self, op: Conv | Pool, launch: CpuLaunch) -> None:
        self.op, self.launch, self.window = op, launch, static_window(op)
        self.flops = (1 + isinstance(op, Conv)) * op.type.count * math.prod(self.window)

    def schedules(self) -> Iterator[WindowSchedule]:
        *_, width, channels = self.op.type.shape
        most = min(self.launch.machine.registers // 2, _MOST_SPAN)
        uneven = min(most, width) if isinstance(width, int) else most - 1
        row_work = estimated(width * channels) * math.prod(self.window)
        for span in (largest_divisor(width, most, most // 2) or uneven, most, most // 2, 1):
            best = WindowSchedule(
                span,
                unrolls_taps=self.window[-1] <= _MOST_UNROLLED_TAPS,
                block_rows=max(1, _LEAST_WORK // row_work),
                splits_interior=estimated(width) > 2 * span,
            )
            yield best
            yield replace(best, unrolls_taps=False)
            yield replace(best, splits_interior=not best.splits_interior)

    def cycles(self, schedule: WindowSchedule) -> float:
        machine = self.launch.machine
        return estimated(self.flops) / (2 * machine.lanes * machine.fmas_per_cycle)

    def emit(self, schedule: WindowSchedule) -> Plan:
        op, launch, block_rows = self.op, self.launch, schedule.block_rows
        slide = Slide(op, launch, schedule)
        image = launch.input(op.input, has_contiguous_channels)
        *outer, width, channels = op.type.shape
        machine, space, rows = launch.machine, op.input.shape[1:-1], product(outer)
        extents = patch_extents(op, slide.window, [1] * (len(space) - 1) + [slide.span])

        def padded(
            kernel: Kernel, batch: Index, channel: Index, mask: Mask, line: list[Index]
        ) -> Callable[[Index], Scalar]:
            def clamped(position: Sequence[Index], sizes: Sequence[Size]) -> list[Index]:
                return [
                    minimum(maximum(at, 0), kernel.size(n - 1)) for at, n in zip(position, sizes)
                ]

            present, start = inside(kernel, line, space), [batch, *clamped(line, space)]

            def load(x: Index) -> Scalar:
                value = kernel[image].load([*start, *clamped([x], space[-1:]), channel], mask)
                is_inside = present & inside(kernel, [x], space[-1:])
                return select(is_inside, value.to(slide.dtype), slide.padding)

            return load

        def plain(
            kernel: Kernel, batch: Index, channel: Index, mask: Mask, line: list[Index]
        ) -> Callable[[Index], Scalar]:
            return lambda x: kernel[image].load([batch, *line, x, channel], mask).to(slide.dtype)

        def each_channel(
            kernel: Kernel, origin: list[Index], pixel: list[Index], lines: Callable[..., Any]
        ) -> None:
            count = kernel.size(channels)
            for channel in loop(0, count, machine.lanes):
                mask = kernel.vectors.tail_mask(channel, count)
                own = partial(lines, kernel, pixel[0], channel, mask)
                slide.run(kernel, own, origin, [*pixel, channel], mask)

        def body(kernel: Kernel) -> None:
            first = kernel.place[0] * block_rows
            for row in loop(first, minimum(first + block_rows, kernel.size(rows))):
                batch, *at = unravel(row, [kernel.size(size) for size in outer])
                for x in loop(0, kernel.size(width), slide.span):
                    origin = origin_of(op, [*at, x])
                    slide_along = partial(each_channel, kernel, origin, [batch, *at, x])
                    corners = (origin, [start + side - 1 for start, side in zip(origin, extents)])
                    is_inside = inside(kernel, corners[0], space) & inside(
                        kernel, corners[1], space
                    )
                    if schedule.splits_interior:
                        branch(
                            kernel.vectors,
                            is_inside,
                            partial(slide_along, plain),
                            partial(slide_along, padded),
                        )
                    else:
                        slide_along(padded)

        name = f"{op.kind}_pool" if isinstance(op, Pool) else "depthwise"
        return Plan(name, launch, [ceil_div(rows, block_rows)], body, self.flops)
