"""Direct convolution of any rank, stride, padding, dilation and group count.

A workgroup gathers the input patch for its block of output pixels into scratch, with the padding
filled in. No padded tensor and no im2col buffer ever reaches memory. A tile's rows are pixels.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from torchkiln.common.dtypes import F32, I8, U8
from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, minimum, unravel
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, largest_divisor, product, static
from torchkiln.lowering.cpu.costs import convolution_cycles
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.micro import micro_kernel_for
from torchkiln.lowering.cpu.panels import Product, spread, vectors_of
from torchkiln.lowering.cpu.patches import has_contiguous_channels
from torchkiln.lowering.cpu.tiles import Tile
from torchkiln.lowering.cpu.windows import is_depthwise
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_BLOCK_PIXELS = 224
_BLOCK_WIDTH = 64
_LEAST_SIDE = 7


def static_weight_shape(op: Conv) -> tuple[int, ...]:
    if op.input.dtype.widened not in (F32, I8, U8):
        raise NoMatch(f"there is no kernel for {op.input.dtype}")
    if (shape := static(op.weight.shape)) is None or 0 in shape or 0 in op.input.shape:
        raise NoMatch("its weight is empty or has a dynamic shape")
    return shape


def _block(
    op: Conv, launch: CpuLaunch, tile: Tile, others: int, fits: Callable[[list[int]], bool]
) -> list[int]:
    """Output pixels in a workgroup, along each spatial axis."""
    # A dynamic size is blocked as the example's is, unless that is tiny.
    *outer, width = space = [
        x if isinstance(x, int) else max(launch.estimate(x), _LEAST_SIDE)
        for x in op.type.shape[1:-1]
    ]
    total = math.prod(space) * others
    pixels = max(min(_BLOCK_PIXELS, total // launch.machine.workgroups), 8 * tile.rows)
    while pixels:
        limit = min(pixels, _BLOCK_WIDTH if outer else pixels)
        block = [1] * len(outer) + [_even_share(width, limit)]
        if outer:
            block[-2] = _even_share(outer[-1], max(pixels // block[-1], 1))
        if fits(block):
            return block
        pixels //= 2
    raise NoMatch("one window does not fit in the cache")


def _even_share(size: int, limit: int) -> int:
    if size <= limit + limit // 4:  # Better than two small blocks, which each read the weights.
        return size
    return largest_divisor(size, limit, -(-limit // 2)) or -(-size // -(-size // limit))


def plan(op: Conv, launch: CpuLaunch) -> Plan | None:
    if is_depthwise(op):
        return None
    *window, inputs, all_outputs = static_weight_shape(op)
    machine, groups, rank = launch.machine, op.groups, op.type.rank
    outputs, space = all_outputs // groups, op.type.shape[1:-1]
    micro = micro_kernel_for(machine, op.input, op.weight)
    tile = micro.tile(outputs)
    panels, depth = -(-outputs // tile.columns), math.prod(window) * inputs

    def fits(block: list[int]) -> bool:
        return (
            4 * (micro.patch(op, window, block).size + math.prod(block) * tile.columns)
            <= machine.l2_bytes * 3 // 4
        )

    others = launch.estimate(op.type.shape[0]) * groups
    block = _block(op, launch, tile, others * panels, fits)
    patch, pixels = micro.patch(op, window, block), math.prod(block)
    blocks = [ceil_div(size, count) for size, count in zip(space, block)]
    block_panels = spread(
        machine,
        panels,
        others * launch.estimate(product(blocks)),
        2 * pixels * depth * tile.columns,
    )

    op = micro.corrected(op, op.weight)
    packed = tile.encoding.pack_windows(op, tile.columns, patch.is_planar)
    weights = launch.input(packed).grouped([[0], [1]])
    image = launch.input(op.input, lambda x: patch.is_planar or has_contiguous_channels(x))
    epilogue = Epilogue(
        launch, op, each_axis(rank), aligned=groups == 1 or outputs % machine.lanes == 0
    )
    flops = 2 * op.type.count * depth
    light_flops = launch.estimate(flops) if epilogue.is_light else 0

    def body(kernel: Kernel) -> None:
        batch, *place, group, panel_block = kernel.place
        corner = [at * count for at, count in zip(place, block)]
        source, packs = (
            patch.fill(kernel, kernel[image], batch, corner, group * inputs),
            kernel[weights],
        )

        def each_panel() -> Iterator[tuple[Index, Index]]:
            first = panel_block * block_panels
            for panel in loop(first, minimum(first + block_panels, panels)):
                yield panel, packs.at.offset([group, panel])

        # A block at the edge computes only the pixels that exist.
        extents = [
            count
            if isinstance(size, int) and size % count == 0
            else minimum(kernel.size(size) - start, count)
            for size, start, count in zip(space, corner, block)
        ]

        def pixel_offset(pixel: Index) -> Index:
            steps = zip(unravel(pixel, extents), op.stride, patch.strides)
            return sum((at * (stride * distance) for at, stride, distance in steps), 0)

        def finish(panel: Index, pixel: Index, sums: Sequence[Scalar]) -> None:
            position = [start + at for start, at in zip(corner, unravel(pixel, extents))]
            for column, totals, mask in vectors_of(kernel, sums, panel, outputs):
                epilogue.store(kernel, [batch, *position, group * outputs + column], totals, mask)

        present = functools.reduce(operator.mul, extents)
        Product(kernel, tile, source, patch.depth, packs.memory, pixels, pixels, light_flops).run(
            each_panel(), present, pixel_offset, finish
        )

    grid = [op.type.shape[0], *blocks, groups, ceil_div(panels, block_panels)]
    cycles = convolution_cycles(
        machine, launch.estimate(product(op.type.shape[:-1])), depth, all_outputs
    )
    return Plan(f"conv{micro.suffix}", launch, grid, body, flops, cycles)
