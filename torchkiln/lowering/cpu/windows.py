"""Depthwise convolution and pooling: vectors along the channels, a few pixels at a time.

Neighbouring windows overlap, so each loaded vector serves every output that covers it.
"""

import math
from collections.abc import Sequence

from torchkiln.common.dtypes import DType
from torchkiln.dialect import Conv, Pool, Windowed, build
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar, combine, identity_of, number, select
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product, static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.convolution import has_contiguous_channels, inside
from torchkiln.lowering.cpu.tiles import largest_divisor
from torchkiln.lowering.kernels.control import fold, if_below, loop
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.launch import Kernel, Launch, Operand
from torchkiln.lowering.kernels.vectors import Mask

_MOST_UNROLLED_TAPS = 11  # Along the last axis. A wider window loops over its taps.
_LEAST_WORK = 1 << 16


def depthwise(op: Conv, launch: Launch) -> list[Tensor] | None:
    if op.groups == 1 or op.weight.shape[-2:] != (1, op.groups):
        return None
    if (window := static(op.window)) is None:
        raise NoMatch("its window is dynamic")
    taps = build.reshape(op.weight, (math.prod(window), op.groups))
    return _slide(
        op, launch, "depthwise", window, "sum", launch.input(taps, has_contiguous_channels)
    )


def pool(op: Pool, launch: Launch) -> list[Tensor]:
    return _slide(op, launch, f"{op.kind}_pool", op.window, op.kind, None)


def _slide(
    op: Windowed,
    launch: Launch,
    name: str,
    window: Sequence[int],
    kind: str,
    weights: Operand | None,
) -> list[Tensor]:
    if 0 in op.input.shape:
        raise NoMatch("its input is empty")
    *outer, width, channels = op.type.shape
    machine, space = launch.machine, op.input.shape[1:-1]
    dtype: DType = accumulator_dtype(op.input.dtype)
    image = launch.input(op.input, has_contiguous_channels)
    epilogue = Epilogue(launch, op, each_axis(op.type.rank))
    most = machine.registers // 4
    span = largest_divisor(width, most, most // 2) or (
        min(most, width) if isinstance(width, int) else most - 1
    )
    unrolled = window[-1] if window[-1] <= _MOST_UNROLLED_TAPS else 1
    looped = [*window[:-1], window[-1] // unrolled]
    lines, line_work = product(outer), launch.estimate(width * channels) * math.prod(window)
    block_lines = max(
        1, _LEAST_WORK // line_work, launch.estimate(lines) // (2 * machine.workgroups)
    )
    stride, dilation, neutral = (
        op.stride[-1],
        op.dilation[-1],
        number(identity_of(kind, dtype), dtype),
    )
    padding = number(op.fill, dtype) if isinstance(op, Conv) else neutral

    def pixels(
        kernel: Kernel, batch: Index, corner: list[Index], channel: Index, mask: Mask
    ) -> list[Scalar]:
        vectors, source = kernel.vectors, kernel[image]
        last = [kernel.size(size - 1) for size in space]

        def turn(step: Index, totals: list[Scalar]) -> list[Scalar]:
            taps = unravel(step, looped)
            geometry = zip(corner, op.stride, op.padding, taps, op.dilation)
            *line, start = (at * s - before + tap * d for at, s, before, tap, d in geometry)
            line_inside = inside(kernel, line, space)
            line = [minimum(maximum(at, 0), end) for at, end in zip(line, last)]
            if weights is not None:
                factors = [
                    kernel[weights].load([step * unrolled + tap, channel], mask).to(dtype)
                    for tap in range(unrolled)
                ]
                factors = vectors.evaluate(factors)
            for shift in sorted(
                {i * stride + tap * dilation for i in range(span) for tap in range(unrolled)}
            ):
                x = start + shift
                value = source.load(
                    [batch, *line, minimum(maximum(x, 0), last[-1]), channel], mask
                ).to(dtype)
                value = vectors.now(
                    select(line_inside & inside(kernel, [x], space[-1:]), value, padding)
                )
                for i in range(span):
                    tap, between = divmod(shift - i * stride, dilation)
                    if not between and 0 <= tap < unrolled:
                        totals[i] = (
                            combine(kind, totals[i], value)
                            if weights is None
                            else vectors.fma(value, factors[tap], totals[i])
                        )
            return totals

        return fold(vectors, (0, math.prod(looped), 1), [neutral] * span, turn)

    def body(kernel: Kernel) -> None:
        first, count, depth = (
            kernel.place[0] * block_lines,
            kernel.size(width),
            kernel.size(channels),
        )
        even = isinstance(count, int) and count % span == 0
        for line in loop(first, minimum(first + block_lines, kernel.size(lines))):
            batch, *at = unravel(line, [kernel.size(size) for size in outer])
            for x in loop(0, count, span):
                for channel in loop(0, depth, machine.lanes):
                    mask = kernel.vectors.tail_mask(channel, depth)
                    for i, total in enumerate(pixels(kernel, batch, [*at, x], channel, mask)):
                        for _ in [None] if even or i == 0 else if_below(x + i, count):
                            epilogue.store(kernel, [batch, *at, x + i, channel], [total], mask)

    launch.run(
        name,
        [ceil_div(lines, block_lines)],
        body,
        (1 + (weights is not None)) * op.type.count * math.prod(window),
    )
    return []
