"""Depthwise convolution and pooling, channels last.

A thread takes a vector of channels for a strip of neighbouring outputs, whose windows overlap.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from torchkiln.analysis.layout import locate
from torchkiln.dialect import Conv, Pool, Windowed, build
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar, combine, identity_of, number, select
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Shape, ceil_div, largest_divisor, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.operands import below
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.widths import at_width, own_vectors
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import ALWAYS

# Adds one input to a total, given the tap's number and the channel.
_Step = Callable[[Kernel, Scalar, Scalar, Index, Index], Scalar]

_MOST_UNROLLED_TAPS = 7  # Along the last axis.
_MOST_TAPS_AT_ONCE = 16  # LLVM would unroll a larger window too, load it all first, and spill.
_MOST_POOLED_TAPS = 256


def has_one_input_each(op: Conv) -> bool:
    return op.groups > 1 and op.weight.shape[-2] == 1


def match_depthwise(op: Conv, launch: GpuLaunch) -> "StripKernel | None":
    if not has_one_input_each(op):
        return None
    weight = launch.input(op.weight).grouped([range(op.weight.rank - 1), [-1]])
    # Each input channel feeds a run of outputs.
    repeated = (*op.input.shape, op.type.shape[-1] // op.groups)
    image = _channels_last(op.input)
    if repeated[-1] != 1:
        image = build.broadcast(build.reshape(image, (*image.shape, 1)), repeated)
        image = build.reshape(image, (*op.input.shape[:-1], op.type.shape[-1]))

    def step(kernel: Kernel, total: Scalar, value: Scalar, tap: Index, channel: Index) -> Scalar:
        return total + value * kernel[weight].load([tap, channel]).to(total.dtype)

    return StripKernel(op, launch, "depthwise", image, op.window, (0, op.fill), step)


def match_pool(op: Pool, launch: GpuLaunch) -> "StripKernel":
    if estimated(product(op.window)) > _MOST_POOLED_TAPS:
        raise NoMatch("its window is large enough for many threads to share")
    nothing = identity_of(op.kind, accumulator_dtype(op.input.dtype))

    def step(kernel: Kernel, total: Scalar, value: Scalar, tap: Index, channel: Index) -> Scalar:
        return combine(op.kind, total, value)

    return StripKernel(
        op, launch, "pool", _channels_last(op.input), op.window, (nothing, nothing), step
    )


def _channels_last(image: Tensor) -> Tensor:
    return image if locate(image)[1].stride(-1) == 1 else build.copy(image)


@dataclass(frozen=True)
class StripSchedule:
    strip: int  # Neighbouring outputs that one thread computes.
    unrolled_taps: int  # Along the window's last axis, of which it is a divisor.
    may_unroll_window: bool


@dataclass
class StripKernel(Family[StripSchedule]):
    NAME = "window"

    op: Windowed
    launch: GpuLaunch
    name: str
    image: Tensor
    window: Shape
    start_and_padding: tuple[float, float]
    step: _Step

    def __post_init__(self) -> None:
        op = self.op
        if 0 in (*op.type.shape, *self.image.shape):
            raise NoMatch("an operand is empty")
        self.source = self.launch.input(self.image)
        self.sink = Sink.of(op, self.launch, each_axis(op.type.rank), op.type.shape[-1:])

    def schedules(self) -> Iterator[StripSchedule]:
        op, gpu = self.op, self.launch.gpu
        unrolled = largest_divisor(self.window[-1], _MOST_UNROLLED_TAPS) or 1
        is_small = estimated(product(self.window)) <= _MOST_TAPS_AT_ONCE
        busy = gpu.busy_threads * gpu.multiprocessors * self.sink.width.lanes
        overlaps = unrolled > op.stride[-1] and op.dilation[-1] == 1
        best = min(gpu.vectors_in_flight, estimated(op.type.count) // busy)
        best = max(min(best, estimated(op.type.shape[-2])), 1) if overlaps else 1
        for strip, taps in itertools.product((best, 1, 2, 4), (unrolled, 1)):
            yield StripSchedule(strip, taps, is_small)

    def emit(self, schedule: StripSchedule) -> Plan:
        op, launch, image, window = self.op, self.launch, self.image, self.window
        source, sink, strip, unrolled = (
            self.source,
            self.sink,
            schedule.strip,
            schedule.unrolled_taps,
        )
        wide, (*leading, length, channels) = accumulator_dtype(image.dtype), op.type.shape
        start, padding = (number(value, wide) for value in self.start_and_padding)
        work = (*leading, ceil_div(length, strip), channels)
        launch.note(sink.width)

        def slide(
            kernel: Kernel, position: list[Index], first_tap: Index, sums: list[Scalar]
        ) -> list[Scalar]:
            (sample, *space, channel), vectors = position, kernel.vectors
            taps = unravel(first_tap, [kernel.size(size) for size in window])
            geometry = zip(space, op.stride, taps, op.dilation, op.padding)
            *outer, first = (x * stride + tap * gap - pad for x, stride, tap, gap, pad in geometry)

            @cache
            def pixel(further: int) -> Scalar:
                present, at = ALWAYS, []
                for x, size in zip([*outer, first + further], map(kernel.size, image.shape[1:])):
                    present &= below(-1, x) & below(x, size)
                    at.append(maximum(minimum(x, size - 1), 0))
                value = kernel[source].load([sample, *at, channel])
                return vectors.now(select(present, value.to(wide), padding))

            for tap in range(unrolled):
                inputs = (pixel(i * op.stride[-1] + tap * op.dilation[-1]) for i in range(strip))
                sums = vectors.evaluate(
                    [
                        self.step(kernel, *pair, first_tap + tap, channel)
                        for pair in zip(sums, inputs)
                    ]
                )
            return sums

        def body(kernel: Kernel) -> None:
            for flat in own_vectors(kernel, launch.threads, sink.width, product(work)):
                *outer, piece, channel = unravel(flat, [kernel.size(size) for size in work])
                taps = (0, kernel.size(product(window)), unrolled)
                turn = partial(slide, kernel, [*outer, piece * strip, channel])
                accs = fold(
                    kernel.vectors,
                    taps,
                    [start] * strip,
                    turn,
                    unroll=None if schedule.may_unroll_window else "disable",
                )
                for i, total in enumerate(accs):
                    for _ in if_below(piece * strip + i, kernel.size(length)):
                        sink.store(kernel, [*outer, piece * strip + i, channel], [total])

        grid = [ceil_div(product(work), launch.threads * sink.width.lanes)]
        flops = 2 * op.type.count * product(window)
        return Plan(self.name, launch, grid, partial(at_width, width=sink.width, body=body), flops)
