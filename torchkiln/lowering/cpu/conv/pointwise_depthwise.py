"""A 1×1 convolution and the depthwise one after it, as one kernel.

In an inverted residual block the tensor between them is by far the largest. Here it exists only in
scratch: a workgroup computes one panel of its channels under a block of output pixels, with the
padding around it, and slides the window over that. Where blocks overlap, pixels are computed twice.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torchkiln.analysis.views import is_scattered_into
from torchkiln.common.dtypes import F32, I8, U8
from torchkiln.dialect import Conv, Matmul, build, producer
from torchkiln.dialect.scalar import LOOKUP, READ, Scalar, select, tensors_in
from torchkiln.ir.index import Index, maximum, minimum, to_index, unravel
from torchkiln.ir.sizes import ceil_div, static
from torchkiln.lowering.cpu.conv.costs import FMAS_PER_CYCLE
from torchkiln.lowering.cpu.conv.patches import inside, origin_of, patch_extents
from torchkiln.lowering.cpu.conv.windows import Slide, is_depthwise, span_for
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, Piece, Product, points_of
from torchkiln.lowering.cpu.gemm.micro import micro_kernel_for
from torchkiln.lowering.cpu.gemm.micro.integers import words_of
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.register_tile import Tile
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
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


@dataclass(frozen=True)
class _Blocking:
    tile: Tile
    block: tuple[int, ...]  # Output pixels in a workgroup.
    extents: list[int]  # Input pixels under them.
    cost: float  # In multiply-adds, for each element between the two ops.


def _blockings(
    op: Conv, window: Sequence[int], micro: MicroKernel, launch: CpuLaunch
) -> Iterator[_Blocking]:
    """The tiles and blocks whose patch stays in the cache."""
    machine, sizes = launch.machine, op.type.shape[1:-1]
    space = [
        x if isinstance(x, int) else max(launch.estimate(x), _LEAST_DYNAMIC_SIDE) for x in sizes
    ]
    steps = [1] * (len(space) - 1) + [span_for(sizes[-1], machine)]
    sides = [
        {
            -(-size // (count * step)) * step
            for count in range(-(-size // _MOST_SIDE), size // _MOST_SIDE + _MOST_BLOCKS)
        }
        for size, step in zip(space, steps)
    ]
    vectors = -(-op.groups // machine.lanes)
    for block in itertools.product(*map(sorted, sides)):
        extents = patch_extents(op, window, block)
        counts = [-(-size // side) for size, side in zip(space, block)]
        overlap = math.prod(
            1 + (count - 1) * (extent - side * stride) / (size * stride)
            for count, extent, side, size, stride in zip(counts, extents, block, space, op.stride)
        )
        places = launch.estimate(op.type.shape[0]) * math.prod(counts)
        padding = math.prod(block) * math.prod(counts) / math.prod(space)
        padding *= _RAGGED if counts[-1] > 1 else 1
        for tile in map(micro.fitted, Tile.candidates(machine, spare=micro.spare)):
            if 4 * tile.columns * math.prod(extents) <= machine.l2_bytes * 3 // 8:
                waste = tile.cost(vectors) / vectors * overlap * padding
                yield _Blocking(
                    tile,
                    block,
                    extents,
                    waste * (1 + _IDLE_PIECES / (places * -(-vectors // tile.width))),
                )


def _absorbable(op: Conv) -> Matmul | None:
    first = producer(op.input, Matmul) if is_depthwise(op) else None
    if first is None or first.parts > 1 or first.rhs.rank > 2 or static(first.rhs.shape) is None:
        return None
    others = [op.weight, *tensors_in([op.epilogue], READ), *tensors_in([op.epilogue], LOOKUP)]
    alone = len(op.input.readers) == 1 and op.input not in others
    alone = alone and not any(
        map(is_scattered_into, [first.lhs, first.rhs, *tensors_in([first.epilogue])])
    )
    is_plain = first.lhs.dtype is F32 or (first.lhs.dtype is U8 and first.rhs.dtype is I8)
    return (
        first
        if alone and is_plain and op.input.dtype is F32 and 0 not in (*first.lhs.shape, op.groups)
        else None
    )


class _Patch:
    """The first op's result under a block, as `[*space][tile columns]`."""

    def __init__(
        self, kernel: Kernel, op: Conv, blocking: _Blocking, corner: Sequence[Index]
    ) -> None:
        self.kernel, self.op, self.blocking = kernel, op, blocking
        self.memory: Memory = kernel.scratch(
            F32, math.prod(blocking.extents) * blocking.tile.columns
        )
        self.origin = origin_of(op, corner)
        # The part that lies in the image, and not in the padding.
        self.firsts = [maximum(start, 0) for start in self.origin]
        self.counts = [
            maximum(minimum(start + extent, kernel.size(size)) - first, 0)
            for start, extent, size, first in zip(
                self.origin, blocking.extents, op.input.shape[1:-1], self.firsts
            )
        ]

    def offset(self, local: Sequence[Index]) -> Index:
        pixel: Index = 0
        for at, extent in zip(local, self.blocking.extents):
            pixel = pixel * extent + at
        return pixel * self.blocking.tile.columns

    def in_image(self, pixel: Sequence[Index]) -> list[Index]:
        return [first + at for first, at in zip(self.firsts, pixel)]

    def store(self, position: Sequence[Index], column: Index, value: Scalar) -> None:
        local = [at - start for at, start in zip(position, self.origin)]
        self.memory.store(self.offset(local) + column, value)

    def pad(self, value: Scalar) -> None:
        kernel, tile, (*outer, width) = self.kernel, self.blocking.tile, self.blocking.extents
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
        return lambda x: self.memory.load(start + x * self.blocking.tile.columns)


def plan(op: Conv, launch: CpuLaunch) -> Plan | None:
    first, window = _absorbable(op), static(op.window)
    if first is None or window is None:
        return None
    depth, micro = (
        launch.estimate(first.rhs.shape[0]),
        micro_kernel_for(launch.machine, first.lhs, first.rhs),
    )
    per_step = micro.reads_in_place(first.lhs)
    if not per_step:
        return None
    blocking = min(
        _blockings(op, window, micro, launch), key=lambda blocking: blocking.cost, default=None
    )
    if blocking is None:
        return None
    tile, space, channels = blocking.tile, op.type.shape[1:-1], op.groups
    launch.note(first)
    source = launch.input(
        first.lhs, lambda x: micro.reads(x) and x.starts_rows_at_multiples(per_step)
    )
    packed = tile.encoding.pack_matrix(first.rhs, tile.columns)
    weights = launch.input(build.reshape(packed, packed.shape[-3:]))
    formulas = Formulas(launch, [first.epilogue], first.type.shape)
    slide = Slide(op, launch)
    blocks = [ceil_div(size, side) for size, side in zip(space, blocking.block)]
    flops = 2 * first.type.count * depth
    light_flops = launch.estimate(flops) if formulas.are_light else 0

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
        steps = [(depth // per_step, kernel.size(source.layout.stride(-1) or 0))]
        sides = [
            x if isinstance(x, int) else most for x, most in zip(patch.counts, blocking.extents)
        ]
        block = Block(tile, sides)
        typical = min(block.rows, math.prod(map(launch.estimate, op.input.shape[1:-1])))
        Product(
            kernel,
            block,
            words_of(image.memory) if per_step > 1 else image.memory,
            steps,
            packs.memory,
            tile.count(typical),
            light_flops,
        ).run(
            iter([Piece(panel, packs.at.offset([panel]))]),
            patch.counts,
            lambda pixel: image.at.offset([batch, *patch.in_image(pixel), 0]) // per_step,
            finish,
        )

    def body(kernel: Kernel) -> None:
        batch, *place, panel = kernel.place
        corner = [at * side for at, side in zip(place, blocking.block)]
        patch = _Patch(kernel, op, blocking, corner)
        patch.pad(slide.padding)
        multiply(kernel, patch, batch, panel)
        *outer, width = (
            minimum(kernel.size(size) - start, side)
            for size, start, side in zip(space, corner, blocking.block)
        )
        columns = minimum(channels - panel * tile.columns, tile.columns)
        for line in loop(0, functools.reduce(operator.mul, outer, 1)):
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

    grid = [op.type.shape[0], *blocks, -(-channels // tile.columns)]
    # Beside the depthwise kernel alone, which leaves the 1×1 convolution still to be done.
    extra = (blocking.cost - _WASTE_APART) * depth / per_step - _TRAFFIC
    cycles = slide.cycles + extra * launch.estimate(first.type.count) / (
        tile.lanes * FMAS_PER_CYCLE
    )
    return Plan(
        f"pointwise_depthwise{micro.suffix}", launch, grid, body, flops + slide.flops, cycles
    )
