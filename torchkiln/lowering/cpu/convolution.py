"""Direct convolution of any rank, stride, padding, dilation and group count.

A workgroup gathers the input patch for its block of output pixels into scratch, with the padding
filled in. No padded tensor and no im2col buffer ever reaches memory. A tile's rows are pixels.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from torchkiln.common.dtypes import F32, I8, U8
from torchkiln.dialect import Conv, Windowed, build
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size, ceil_div, product, static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.integers import Dot, Words
from torchkiln.lowering.cpu.packing import pack
from torchkiln.lowering.cpu.panels import Loops, Product, spread, vectors_of
from torchkiln.lowering.cpu.tiles import Tile, largest_divisor
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.launch import Kernel, Launch
from torchkiln.lowering.kernels.layout import Layout, Run, locate, merged
from torchkiln.lowering.kernels.memory import Buffer, Memory
from torchkiln.lowering.kernels.vectors import ALWAYS, Mask, both, integer

_BLOCK_PIXELS = 224
_BLOCK_WIDTH = 64
_LEAST_SIDE = 7


def static_weight_shape(op: Conv) -> tuple[int, ...]:
    if op.input.dtype.widened not in (F32, I8, U8):
        raise NoMatch(f"there is no kernel for {op.input.dtype}")
    if (shape := static(op.weight.shape)) is None or 0 in shape or 0 in op.input.shape:
        raise NoMatch("its weight is empty or has a dynamic shape")
    return shape


def has_contiguous_channels(layout: Layout) -> bool:
    return layout.stride(-1) == 1


def inside(kernel: Kernel, position: Sequence[Index], sizes: Sequence[Size]) -> Scalar:
    tests = [
        (integer(at) >= 0) & (integer(at) < integer(kernel.size(size)))
        for at, size in zip(position, sizes)
    ]
    return kernel.vectors.now(functools.reduce(Scalar.__and__, tests, ALWAYS))


def origin_of(op: Windowed, output: Sequence[Index]) -> list[Index]:
    """Where an output pixel's window starts in the input. It is negative in the padding."""
    return [at * stride - before for at, stride, before in zip(output, op.stride, op.padding)]


def patch_extents(op: Windowed, window: Sequence[int], block: Sequence[int]) -> list[int]:
    """The input pixels under a block of output pixels, along each axis."""
    geometry = zip(block, op.stride, window, op.dilation)
    return [(count - 1) * stride + (taps - 1) * gap + 1 for count, stride, taps, gap in geometry]


class _Patch:
    """The input under a block of output pixels: `[*space][channel]`, or planar if the input is."""

    def __init__(
        self,
        op: Conv,
        window: Sequence[int],
        channels: int,
        block: Sequence[int],
        planar: bool,
        lanes: int,
        dot: Dot | None,
    ) -> None:
        self.op, self.channels, self.planar, self.lanes, self.dot = op, channels, planar, lanes, dot
        channels = dot.words(channels) if dot else channels
        self.extents = patch_extents(op, window, block)
        pixel = 1 if planar else channels
        self.strides = [math.prod(self.extents[axis + 1 :]) * pixel for axis in range(len(block))]
        self.channel_stride = math.prod(self.extents) if planar else 1
        self.size = math.prod(self.extents) * channels + lanes  # A vector may run over the end.
        taps = [
            (count, stride * dilation)
            for count, stride, dilation in zip(window, self.strides, op.dilation)
        ]
        nest = [(channels, self.channel_stride), *taps] if planar else [*taps, (channels, 1)]
        runs = merged([Run(*level) for level in nest])
        self.depth = cast(Loops, runs or [(1, 1)])

    def _prefetch(
        self, image: Buffer, batch: Index, origin: Sequence[Index], first_channel: Index
    ) -> None:
        """Planes are the caller's, so not in cache, and each masked load would wait its turn."""
        *outer, width = self.extents
        for line in loop(0, self.channels * math.prod(outer)):
            plane, *local = unravel(line, [self.channels, *outer])
            position = [maximum(start + at, 0) for start, at in zip(origin, [*local, 0])]
            for at in loop(0, width + self.lanes, self.lanes):
                image.prefetch([batch, *position, first_channel + plane], at)

    def fill(
        self,
        kernel: Kernel,
        image: Buffer,
        batch: Index,
        corner: Sequence[Index],
        first_channel: Index,
    ) -> Memory:
        vectors, dot = kernel.vectors, self.dot
        patch = (
            kernel.scratch(dot.staged, dot.scratch_elements(self.size))
            if dot
            else kernel.scratch(F32, self.size)
        )
        space = self.op.input.shape[1:-1]
        origin = origin_of(self.op, corner)
        lines = self.extents[:-1] if self.planar else self.extents
        if self.planar:
            self._prefetch(image, batch, origin, first_channel)
        for plane in loop(0, self.channels if self.planar else 1):
            for line in loop(0, math.prod(lines)):
                position = [start + at for start, at in zip(origin, unravel(line, lines))]
                present = inside(kernel, position, space)
                if dot:
                    start = image.at.offset([batch, *position, first_channel])
                    dot.stage(
                        image.memory,
                        start,
                        self.channels,
                        patch,
                        line * self.strides[-1],
                        present,
                        self.op.fill,
                    )
                    continue
                length = self.extents[-1] if self.planar else self.channels
                for at in loop(0, length, self.lanes):
                    if self.planar:
                        column = vectors.counting(integer(origin[-1] + at))
                        mask: Mask = (column >= 0) & (column < integer(kernel.size(space[-1])))
                        source = [batch, *position, origin[-1] + at, first_channel + plane]
                    else:
                        mask, source = (
                            vectors.tail_mask(at, length),
                            [batch, *position, first_channel + at],
                        )
                    value = image.memory.load(image.at.offset(source), both(mask, present))
                    patch.store(plane * self.channel_stride + line * length + at, value.widened())
        return Words(patch.memref, patch.dtype, vectors) if dot else patch


def _block(
    op: Conv, launch: Launch, tile: Tile, others: int, fits: Callable[[list[int]], bool]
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
            block[-2] = _even_share(outer[-1], pixels // block[-1])
        if fits(block):
            return block
        pixels //= 2
    raise NoMatch("one window does not fit in the cache")


def _even_share(size: int, limit: int) -> int:
    return largest_divisor(size, limit, -(-limit // 2)) or -(-size // -(-size // limit))


def lower(op: Conv, launch: Launch) -> list[Tensor]:
    *window, inputs, all_outputs = static_weight_shape(op)
    machine, groups, rank = launch.machine, op.groups, op.type.rank
    outputs, space = all_outputs // groups, op.type.shape[1:-1]
    # An image of a few planes is read as it is, without a transpose.
    dot = Dot.of(machine, op.input, op.weight)
    planar = (
        not dot
        and inputs < machine.lanes
        and locate(op.input)[1].stride(-2) == 1
        and op.input.shape[-2] != 1
    )
    tile = dot.tile(outputs) if dot else Tile.choose(machine, outputs)
    panels, depth = -(-outputs // tile.columns), math.prod(window) * inputs

    def patch_for(block: list[int]) -> _Patch:
        return _Patch(op, window, inputs, block, planar, machine.lanes, dot)

    def fits(block: list[int]) -> bool:
        return (
            4 * (patch_for(block).size + math.prod(block) * tile.columns)
            <= machine.l2_bytes * 3 // 4
        )

    others = launch.estimate(op.type.shape[0]) * groups
    block = _block(op, launch, tile, others * panels, fits)
    patch, pixels = patch_for(block), math.prod(block)
    blocks = [ceil_div(size, count) for size, count in zip(space, block)]
    block_panels = spread(
        machine,
        panels,
        others * launch.estimate(product(blocks)),
        2 * pixels * depth * tile.columns,
    )

    if dot:
        op, packed = dot.corrected(op, op.weight), dot.pack(op.weight, tile.columns, groups)
    else:
        split = build.reshape(op.weight, (math.prod(window), inputs, groups, outputs))
        matrices = build.transpose(split, (2, 1, 0, 3) if planar else (2, 0, 1, 3))
        packed = pack(build.reshape(matrices, (groups, depth, outputs)), tile.columns)
    weights = launch.input(packed).grouped([[0], [1]])
    image = launch.input(op.input, lambda layout: planar or has_contiguous_channels(layout))
    epilogue = Epilogue(
        launch, op, each_axis(rank), aligned=groups == 1 or outputs % machine.lanes == 0
    )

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
        Product(
            kernel, tile, source, patch.depth, packs.memory, pixels, pixels, epilogue.is_light
        ).run(each_panel(), present, pixel_offset, finish)

    grid = [op.type.shape[0], *blocks, groups, ceil_div(panels, block_panels)]
    launch.run("conv_int8" if dot else "conv", grid, body, 2 * op.type.count * depth)
    return []
