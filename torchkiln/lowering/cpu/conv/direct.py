"""Direct convolution of any rank, stride, padding, dilation and group count.

A workgroup gathers the input patch for its block of output pixels into scratch, with the padding
filled in. No padded tensor and no im2col buffer ever reaches memory. A tile's rows are pixels.
"""

import math
from collections.abc import Callable

from torchkiln.common.dtypes import F32, I8, U8
from torchkiln.dialect import Conv
from torchkiln.ir.index import Index, minimum, opaque
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, largest_divisor, product, static
from torchkiln.lowering.cpu.conv.costs import convolution_cycles
from torchkiln.lowering.cpu.conv.patches import PixelPatch, has_contiguous_channels
from torchkiln.lowering.cpu.conv.windows import is_depthwise
from torchkiln.lowering.cpu.elementwise.prologues import prologue_for
from torchkiln.lowering.cpu.gemm.loops import (
    Block,
    Finished,
    Pieces,
    Product,
    leaves_cache,
    points_of,
)
from torchkiln.lowering.cpu.gemm.micro import micro_kernel_for
from torchkiln.lowering.cpu.gemm.register_tile import MOST_UNROLLED
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_BLOCK_PIXELS = 224
_BLOCK_WIDTH = 64
_STAGED_BLOCKS = 12
_LEAST_SIDE = 7


def static_weight_shape(op: Conv) -> tuple[int, ...]:
    if op.input.dtype.widened not in (F32, I8, U8):
        raise NoMatch(f"there is no kernel for {op.input.dtype}")
    if (shape := static(op.weight.shape)) is None or 0 in shape or 0 in op.input.shape:
        raise NoMatch("its weight is empty or has a dynamic shape")
    return shape


def _block(op: Conv, launch: CpuLaunch, fits: Callable[[list[int]], bool]) -> list[int]:
    """Output pixels in a workgroup, along each spatial axis."""
    # A dynamic size is blocked as the example's is, unless that is tiny.
    *outer, width = [
        x if isinstance(x, int) else max(launch.estimate(x), _LEAST_SIDE)
        for x in op.type.shape[1:-1]
    ]
    pixels = _BLOCK_PIXELS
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

    block = _block(op, launch, fits)
    patch, pixels = micro.patch(op, window, block), Block(tile, block)
    blocks = [ceil_div(size, count) for size, count in zip(space, block)]
    repeats = math.prod(patch.extents) / (pixels.rows * math.prod(op.stride))
    has_blocks_to_spare = launch.estimate(op.type.shape[0] * product(blocks)) >= _STAGED_BLOCKS
    prologue = None
    if isinstance(patch, PixelPatch) and has_blocks_to_spare:
        prologue = prologue_for(op, op.input, launch, repeats)
    pieces = Pieces(launch, pixels, depth, panels, keeps_blocks=has_blocks_to_spare)

    op = micro.corrected(op, op.weight)
    packed = tile.encoding.pack_windows(op, tile.columns, patch.is_planar)
    weights = launch.input(packed).grouped([[0], [1]])
    image = prologue or launch.input(
        op.input, lambda layout: patch.is_planar or has_contiguous_channels(layout)
    )
    epilogue = Epilogue(
        launch, op, each_axis(rank), aligned=groups == 1 or outputs % machine.lanes == 0
    )
    flops = 2 * op.type.count * depth
    light_flops = launch.estimate(flops) if epilogue.is_light else 0
    prefetches = leaves_cache(launch, op)

    def body(kernel: Kernel) -> None:
        batch, *place, group = kernel.place
        corner = [at * count for at, count in zip(place, block)]
        source, packs = (
            patch.fill(kernel, image, batch, corner, group * inputs),
            kernel[weights],
        )

        # A block at the edge computes only the pixels that exist.
        extents = [
            count
            if isinstance(size, int) and size % count == 0
            else minimum(kernel.size(size) - start, count)
            for size, start, count in zip(space, corner, block)
        ]

        def pixel_offset(pixel: list[Index]) -> Index:
            steps = zip(pixel, op.stride, patch.strides)
            offset = sum((at * (stride * distance) for at, stride, distance in steps), 0)
            # Seeing that windows overlap, LLVM would keep what they share, and spill accumulators.
            return opaque(offset) if patch.strides[-1] < MOST_UNROLLED else offset

        def placed(pixel: list[Index]) -> list[Index]:
            return [batch, *(start + at for start, at in zip(corner, pixel))]

        def finish(panel: Index, finished: Finished) -> None:
            rows = [(placed(pixel), sums) for pixel, sums in finished]
            epilogue.store_each(kernel, points_of(kernel, rows, panel, outputs, 1, group * outputs))

        def prefetch(panel: Index, pixel: list[Index]) -> None:
            epilogue.prefetch(
                kernel, placed(pixel), group * outputs + panel * tile.columns, tile.columns
            )

        Product(kernel, pixels, source, patch.depth, packs.memory, pixels.tiles, light_flops).run(
            pieces.own(kernel, lambda panel: packs.at.offset([group, panel])),
            extents,
            pixel_offset,
            finish,
            prefetch if prefetches else None,
        )

    grid = [op.type.shape[0], *blocks, groups]
    cycles = convolution_cycles(
        machine, launch.estimate(product(op.type.shape[:-1])), depth, all_outputs
    )
    return Plan(f"conv{micro.suffix}", launch, grid, body, flops, cycles)
