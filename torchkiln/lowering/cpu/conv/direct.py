"""Direct convolution of any rank, stride, padding, dilation and group count.

A workgroup gathers the input patch for its block of output pixels into scratch, with the padding
filled in. No padded tensor and no im2col buffer ever reaches memory. A tile's rows are pixels.
"""

import itertools
import math
from collections.abc import Iterator

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Conv
from torchkiln.ir.index import Index, minimum, opaque
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, largest_divisor, product, static
from torchkiln.lowering.cpu.conv.costs import convolution_cycles
from torchkiln.lowering.cpu.conv.patches import PixelPatch, has_contiguous_channels
from torchkiln.lowering.cpu.conv.windows import is_depthwise
from torchkiln.lowering.cpu.elementwise.prologues import prologue_pays
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, GemmLoops, Pieces, points_of
from torchkiln.lowering.cpu.gemm.micro import micro_kernel_for
from torchkiln.lowering.cpu.gemm.register_tile import MOST_UNROLLED, RegisterTile
from torchkiln.lowering.cpu.gemm.schedule import (
    GemmSchedule,
    for_few_rows,
    gemm_schedule,
    leaves_cache,
    with_variations,
)
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.family import Family, at_least_if_dynamic, estimated
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.prologues import Prologue

_BLOCK_PIXELS = 224
_BLOCK_WIDTH = 64
_STAGED_BLOCKS = 12
_LEAST_SIDE = 7


def static_weight_shape(op: Conv) -> tuple[int, ...]:
    if (shape := static(op.weight.shape)) is None or 0 in shape or 0 in op.input.shape:
        raise NoMatch("its weight is empty or has a dynamic shape")
    return shape


def match(op: Conv, launch: CpuLaunch) -> "DirectConv | None":
    return None if is_depthwise(op) else DirectConv(op, launch)


def _even_share(size: int, limit: int) -> int:
    if size <= limit + limit // 4:  # Better than two small blocks, which each read the weights.
        return size
    return largest_divisor(size, limit, ceil_div(limit, 2)) or ceil_div(size, ceil_div(size, limit))


class DirectConv(Family[GemmSchedule]):
    NAME = "conv"

    def __init__(self, op: Conv, launch: CpuLaunch) -> None:
        self.op, self.launch, self.machine = op, launch, launch.machine
        *self.window, self.inputs, all_outputs = static_weight_shape(op)
        self.outputs, self.k_size = all_outputs // op.groups, math.prod(self.window) * self.inputs
        self.micro = micro_kernel_for(launch.machine, op)
        self.flops = 2 * op.type.count * self.k_size

    def schedules(self) -> Iterator[GemmSchedule]:
        tiles = self.micro.tiles(self.outputs)
        if not any(self._blocks(tiles[0])):
            raise NoMatch("one window does not fit in the cache")
        for tile in tiles:
            for block in itertools.islice(self._blocks(tile), 2):
                yield from with_variations(
                    for_few_rows(self._schedule(tile, block), self.machine, tile)
                )

    def _blocks(self, tile: RegisterTile) -> Iterator[list[int]]:
        """Yields the blocks of output pixels that fit in the cache, largest first."""
        *outer, width = (at_least_if_dynamic(x, _LEAST_SIDE) for x in self.op.type.shape[1:-1])
        for pixels in (_BLOCK_PIXELS >> halvings for halvings in range(_BLOCK_PIXELS.bit_length())):
            limit = min(pixels, _BLOCK_WIDTH if outer else pixels)
            block = [1] * len(outer) + [_even_share(width, limit)]
            if outer:
                block[-2] = _even_share(outer[-1], max(pixels // block[-1], 1))
            patch = self.micro.patch(self.op, self.window, block)
            scratch_bytes = F32.bytes * (patch.size + math.prod(block) * tile.columns)
            if scratch_bytes <= self.machine.l2_bytes * 3 // 4:
                yield block

    def _schedule(self, tile: RegisterTile, block: list[int]) -> GemmSchedule:
        op, patch = self.op, self.micro.patch(self.op, self.window, block)
        blocks = op.type.shape[0] * product(map(ceil_div, op.type.shape[1:-1], block))
        has_blocks_to_spare = estimated(blocks) >= _STAGED_BLOCKS
        repeats = math.prod(patch.extents) / (math.prod(block) * math.prod(op.stride))
        may_fuse = has_blocks_to_spare and isinstance(patch, PixelPatch)
        return gemm_schedule(
            self.machine,
            tile,
            block,
            patch.k_loops,
            self.flops,
            Block(tile, block).tiles,
            keeps_blocks=has_blocks_to_spare,
            fuses_prologue=may_fuse and prologue_pays(op, op.input, repeats),
            prefetches_result=leaves_cache(self.machine, op),
        )

    def cycles(self, schedule: GemmSchedule) -> float:
        pixels = estimated(product(self.op.type.shape[:-1]))
        steps = self.k_size
        if self.op.input.dtype.is_float:  # A step may take several bf16 products.
            steps = estimated(self.micro.tile(schedule.tile).encoding.steps(steps))
        return convolution_cycles(self.machine, pixels, steps, self.outputs * self.op.groups)

    def emit(self, schedule: GemmSchedule) -> Plan:
        launch, micro, block = self.launch, self.micro, schedule.block
        inputs, outputs, space = self.inputs, self.outputs, self.op.type.shape[1:-1]
        tile, patch = micro.tile(schedule.tile), micro.patch(self.op, self.window, block)
        prologue = Prologue(launch, self.op.input) if schedule.fuses_prologue else None
        pixels, panels = Block(tile, block), ceil_div(outputs, tile.columns)
        pieces = Pieces(launch, pixels, self.k_size, panels, schedule.keeps_blocks)
        op = micro.corrected(self.op, self.op.weight)
        packed = tile.encoding.pack_windows(op, tile.columns, patch.is_planar)
        weights = launch.input(packed).grouped([[0], [1]])
        image = prologue or launch.input(
            op.input, lambda layout: patch.is_planar or has_contiguous_channels(layout)
        )
        is_aligned = op.groups == 1 or outputs % tile.lanes == 0
        epilogue = Epilogue(launch, op, each_axis(op.type.rank), aligned=is_aligned)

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
                # If it saw windows overlap, LLVM would keep what they share, and spill.
                return opaque(offset) if patch.strides[-1] < MOST_UNROLLED else offset

            def placed(pixel: list[Index]) -> list[Index]:
                return [batch, *(start + at for start, at in zip(corner, pixel))]

            def finish(panel: Index, finished: Finished) -> None:
                rows = [(placed(pixel), sums) for pixel, sums in finished]
                epilogue.store_each(
                    kernel, points_of(kernel, rows, panel, outputs, 1, group * outputs)
                )

            def prefetch(panel: Index, pixel: list[Index]) -> None:
                epilogue.prefetch(
                    kernel, placed(pixel), group * outputs + panel * tile.columns, tile.columns
                )

            GemmLoops(
                kernel, schedule, pixels, source, patch.k_loops, packs.memory, epilogue.is_light
            ).run(
                pieces.own(kernel, lambda panel: packs.at.offset([group, panel])),
                extents,
                pixel_offset,
                finish,
                prefetch if schedule.prefetches_result else None,
            )

        grid = [op.type.shape[0], *map(ceil_div, space, block), op.groups]
        return Plan(f"conv{micro.suffix}", launch, grid, body, self.flops)
