"""A 1×1 convolution and the depthwise one after it, as one kernel.

In an inverted residual block the tensor between them is by far the largest. Here it exists only in
scratch: a workgroup computes one panel of its channels under a block of output pixels, with the
padding around it, and slides the window over that. Where blocks overlap, pixels are computed twice.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchkiln.analysis.views import is_scattered_into
from torchkiln.common.dtypes import BF16, F32, I8, U8
from torchkiln.dialect import Conv, Matmul, producer
from torchkiln.dialect.scalar import LOOKUP, READ, Scalar, select, tensors_in
from torchkiln.ir.index import Index, index_product, maximum, minimum, to_index, unravel
from torchkiln.ir.sizes import ceil_div, static
from torchkiln.lowering.cpu.conv.patches import inside, origin_of, patch_extents
from torchkiln.lowering.cpu.conv.windows import Slide, SlidingWindow, WindowSchedule, is_depthwise
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, GemmLoops, Piece, points_of
from torchkiln.lowering.cpu.gemm.micro import micro_kernel_for
from torchkiln.lowering.cpu.gemm.micro.dot_products import words_of
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile
from torchkiln.lowering.cpu.gemm.schedule import GemmSchedule, gemm_schedule
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.family import Family, at_least_if_dynamic, estimated
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import integer

_MOST_BLOCKS = 32  # That are tried along an axis, each count giving a block size.
_MOST_SIDE = 128
_LEAST_DYNAMIC_SIDE = 14
# What a trip through memory costs an element, in multiply-adds. It pays for the overlap.
_TRAFFIC = 48
_IDLE_PIECES = 1.5  # How long workers wait for the last of them.
_RAGGED = 1.15  # Lines whose length differs from block to block end in short tiles.
_WASTE_APART = 1.1  # Of the 1×1 convolution in a kernel of its own.
_NARROW = ((U8, I8), (BF16, BF16))  # The operands of its dot products.
_MOST_SCHEDULES = 12  # Of the hundreds that fit, the best by estimate.


@dataclass(frozen=True)
class FusedSchedule:
    gemm: GemmSchedule  # Of the 1×1 convolution. Its block counts the depthwise one's outputs.
    window: WindowSchedule


def _absorbable(op: Conv) -> Matmul | None:
    first = producer(op.input, Matmul) if is_depthwise(op) else None
    if first is None or first.parts > 1 or first.rhs.rank > 2 or static(first.rhs.shape) is None:
        return None
    others = [op.weight, *tensors_in([op.epilogue], READ), *tensors_in([op.epilogue], LOOKUP)]
    alone = len(op.input.readers) == 1 and op.input not in others
    alone = alone and not any(
        map(is_scattered_into, [first.lhs, first.rhs, *tensors_in([first.epilogue])])
    )
    is_plain = first.lhs.dtype is F32 or (first.lhs.dtype, first.rhs.dtype) in _NARROW
    return (
        first
        if alone and is_plain and op.input.dtype is F32 and 0 not in (*first.lhs.shape, op.groups)
        else None
    )


class _Patch:
    """The first op's result under a block, as `[*space][tile columns]`."""

    def __init__(
        self,
        kernel: Kernel,
        op: Conv,
        tile: RegisterTile,
        extents: list[int],
        corner: Sequence[Index],
    ) -> None:
        self.kernel, self.op, self.tile, self.extents = kernel, op, tile, extents
        self.memory: Memory = kernel.scratch(F32, math.prod(self.extents) * self.tile.columns)
        self.origin = origin_of(op, corner)
        # The part that lies in the image, and not in the padding.
        self.firsts = [maximum(start, 0) for start in self.origin]
        self.counts = [
            maximum(minimum(start + extent, kernel.size(size)) - first, 0)
            for start, extent, size, first in zip(
                self.origin, self.extents, op.input.shape[1:-1], self.firsts
            )
        ]

    def offset(self, local: Sequence[Index]) -> Index:
        pixel: Index = 0
        for at, extent in zip(local, self.extents):
            pixel = pixel * extent + at
        return pixel * self.tile.columns

    def in_image(self, pixel: Sequence[Index]) -> list[Index]:
        return [first + at for first, at in zip(self.firsts, pixel)]

    def store(self, position: Sequence[Index], column: Index, value: Scalar) -> None:
        local = [at - start for at, start in zip(position, self.origin)]
        self.memory.store(self.offset(local) + column, value)

    def pad(self, value: Scalar) -> None:
        kernel, tile, (*outer, width) = self.kernel, self.tile, self.extents
        left = minimum(self.firsts[-1] - self.origin[-1], width)
        for line in loop(0, math.prod(outer)):
            local = unravel(line, outer)
            position = [start + at for start, at in zip(self.origin, local)]
            present = inside(kernel, position, self.op.input.shape[1:-1])
            kept = to_index(kernel.vectors.number(select(present, integer(self.counts[-1]), 0)))
            for start, stop in ((0, left), (left + kept, width)):
                for at in loop(start * tile.columns, stop * tile.columns, tile.lanes):
                    self.memory.store(self.offset([*local, 0]) + at, value)

    def line(self, column: Index, outer: list[Index]) -> Callable[[Index], Scalar]:
        start = self.offset([*outer, 0]) + column
        return lambda x: self.memory.load(start + x * self.tile.columns)


def match(op: Conv, launch: CpuLaunch) -> "PointwiseDepthwise | None":
    first = _absorbable(op)
    if first is None or static(op.window) is None:
        return None
    micro = micro_kernel_for(launch.machine, first)
    per_step = micro.reads_in_place(first.lhs)
    return PointwiseDepthwise(first, op, launch, micro, per_step) if per_step else None


class PointwiseDepthwise(Family[FusedSchedule]):
    NAME = "pointwise_depthwise"

    def __init__(
        self, first: Matmul, op: Conv, launch: CpuLaunch, micro: MicroKernel, per_step: int
    ) -> None:
        self.first, self.op, self.launch, self.micro = first, op, launch, micro
        self.alone, self.per_step = SlidingWindow(op, launch), per_step
        self.k_size = estimated(first.rhs.shape[0])
        self.flops = 2 * first.type.count * self.k_size
        self.space = [at_least_if_dynamic(x, _LEAST_DYNAMIC_SIDE) for x in op.type.shape[1:-1]]
        self.batches = estimated(op.type.shape[0])

    def schedules(self) -> Iterator[FusedSchedule]:
        sliding = next(self.alone.schedules())
        window = WindowSchedule(sliding.span, sliding.unrolls_taps)
        fitting = self._fitting(window.span)
        for tile, block in heapq.nsmallest(_MOST_SCHEDULES, fitting, lambda x: self._waste(*x)):
            steps, tiles = [(self.k_size // self.per_step, 1)], tile.count(self._usual_rows(block))
            gemm = gemm_schedule(self.launch.machine, tile, block, steps, self.flops, tiles)
            yield FusedSchedule(gemm, window)
            yield FusedSchedule(replace(gemm, unrolls_epilogue=not gemm.unrolls_epilogue), window)

    def _extents(self, block: Sequence[int]) -> list[int]:
        return patch_extents(self.op, self.alone.window, block)

    def _fitting(self, span: int) -> Iterator[tuple[RegisterTile, tuple[int, ...]]]:
        """Yields the tiles and blocks whose patch stays in the cache."""
        machine, steps = self.launch.machine, [1] * (len(self.space) - 1) + [span]
        sides = [
            {
                ceil_div(size, count * step) * step
                for count in range(ceil_div(size, _MOST_SIDE), size // _MOST_SIDE + _MOST_BLOCKS)
            }
            for size, step in zip(self.space, steps)
        ]
        tiles = [
            self.micro.tile(x.shape)
            for x in RegisterTile.candidates(machine, spare=self.micro.spare)
        ]
        for block in itertools.product(*map(sorted, sides)):
            column_bytes, room = (
                F32.bytes * math.prod(self._extents(block)),
                machine.l2_bytes * 3 // 8,
            )
            yield from ((tile, block) for tile in tiles if tile.columns * column_bytes <= room)

    def _waste(self, tile: RegisterTile, block: Sequence[int]) -> float:
        """Returns the 1×1 convolution's work, as a multiple of what is strictly needed."""
        counts, vectors = (
            list(map(ceil_div, self.space, block)),
            ceil_div(self.op.groups, tile.lanes),
        )
        axes = zip(counts, self._extents(block), block, self.space, self.op.stride)
        overlap = math.prod(
            1 + (count - 1) * (extent - side * stride) / (size * stride)
            for count, extent, side, size, stride in axes
        )
        padding = math.prod(block) * math.prod(counts) / math.prod(self.space)
        padding *= _RAGGED if counts[-1] > 1 else 1
        tasks = self.batches * math.prod(counts) * ceil_div(vectors, tile.width)
        return tile.cost(vectors) / vectors * overlap * padding * (1 + _IDLE_PIECES / tasks)

    def _usual_rows(self, block: Sequence[int]) -> int:
        """Returns how many pixels of a patch lie in the image, and so need computing."""
        op, given = self.op, self.op.input.shape[1:-1]
        axes = zip(
            self._extents(block), op.padding, given, map(ceil_div, op.type.shape[1:-1], block)
        )
        sides = (
            max(min(extent - before, size) - max(-before, 0), 0)
            if blocks == 1 and isinstance(size, int)
            else extent
            for extent, before, size, blocks in axes
        )
        return min(math.prod(sides), math.prod(map(estimated, given)))

    def cycles(self, schedule: FusedSchedule) -> float:
        """Estimates the time relative to the depthwise kernel, which leaves the 1×1 convolution
        to be done.
        """
        machine = self.launch.machine
        waste = self._waste(self.micro.tile(schedule.gemm.tile), schedule.gemm.block)
        extra = (waste - _WASTE_APART) * self.k_size / self.per_step - _TRAFFIC
        elements, rate = estimated(self.first.type.count), machine.lanes * machine.fmas_per_cycle
        return self.alone.cycles(schedule.window) + extra * elements / rate

    def emit(self, schedule: FusedSchedule) -> Plan:
        first, op, launch, micro = self.first, self.op, self.launch, self.micro
        tile, extents = micro.tile(schedule.gemm.tile), self._extents(schedule.gemm.block)
        k_size, per_step, space, channels = (
            self.k_size,
            self.per_step,
            op.type.shape[1:-1],
            op.groups,
        )
        launch.note(first)
        source = launch.input(
            first.lhs, lambda x: micro.reads(x) and x.starts_rows_at_multiples(per_step)
        )
        packed = tile.encoding.pack_matrix(first.rhs, tile.columns)
        weights = launch.input(packed)
        formulas = Formulas(launch, [first.epilogue], first.type.shape)
        slide = Slide(op, launch, schedule.window)

        def multiply(kernel: Kernel, patch: _Patch, batch: Index, panel: Index) -> None:
            def finish(_panel: Index, finished: Finished) -> None:
                rows = [([batch, *patch.in_image(pixel)], sums) for pixel, sums in finished]
                points = points_of(kernel, rows, panel, channels)
                values = formulas.evaluate_each(kernel, [first.epilogue], points)
                for point, (value,) in zip(points, values):
                    *at, column = point.position[1:]
                    for _ in point.if_stored():
                        patch.store(at, column - panel * tile.columns, value)

            image, packs = kernel[source], kernel[weights]
            steps = [(k_size // per_step, kernel.size(source.layout.stride(-1) or 0))]
            sides = [
                x if isinstance(x, int) else most for x, most in zip(patch.counts, patch.extents)
            ]
            rows, block = (
                words_of(image.memory) if per_step > 1 else image.memory,
                Block(tile, sides),
            )
            GemmLoops(
                kernel, schedule.gemm, block, rows, steps, packs.memory, formulas.are_light
            ).run(
                iter([Piece(panel, packs.at.offset([panel]))]),
                patch.counts,
                lambda pixel: image.at.offset([batch, *patch.in_image(pixel), 0]) // per_step,
                finish,
            )

        def body(kernel: Kernel) -> None:
            batch, *place, panel = kernel.place
            corner = [at * side for at, side in zip(place, schedule.gemm.block)]
            patch = _Patch(kernel, op, tile, extents, corner)
            patch.pad(slide.padding)
            multiply(kernel, patch, batch, panel)
            *outer, width = (
                minimum(kernel.size(size) - start, side)
                for size, start, side in zip(space, corner, schedule.gemm.block)
            )
            columns = minimum(channels - panel * tile.columns, tile.columns)
            for line in loop(0, index_product(outer)):
                for x in loop(0, width, slide.span):
                    local = [*unravel(line, outer), x]
                    origin = [at * stride for at, stride in zip(local, op.stride)]
                    position = [start + at for start, at in zip(corner, local)]
                    for column in loop(0, columns, tile.lanes):
                        channel = panel * tile.columns + column
                        slide.run(
                            kernel,
                            functools.partial(patch.line, column),
                            origin,
                            [batch, *position, channel],
                            kernel.vectors.tail_mask(channel, channels),
                        )

        blocks, panels = map(ceil_div, space, schedule.gemm.block), ceil_div(channels, tile.columns)
        name, flops = f"pointwise_depthwise{micro.suffix}", self.flops + self.alone.flops
        return Plan(name, launch, [op.type.shape[0], *blocks, panels], body, flops)
