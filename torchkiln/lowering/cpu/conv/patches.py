"""The input under a block of a convolution's output pixels, gathered into scratch."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from torchkiln.analysis.layout import Layout, Run, merged
from torchkiln.dialect import Conv, Windowed
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, maximum, minimum, to_index, unravel
from torchkiln.ir.sizes import Size
from torchkiln.lowering.cpu.elementwise.prologues import load_each
from torchkiln.lowering.cpu.gemm.schedule import Loops
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Point, vectors_along
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.memory import Buffer, Memory
from torchkiln.lowering.kernels.prologues import Prologue
from torchkiln.lowering.kernels.vectors import ALWAYS, integer


def has_contiguous_channels(layout: Layout) -> bool:
    return layout.stride(-1) == 1


def inside(kernel: Kernel, position: Sequence[Index], sizes: Sequence[Size]) -> Scalar:
    tests = [
        (integer(at) >= 0) & (integer(at) < integer(kernel.size(size)))
        for at, size in zip(position, sizes)
    ]
    return kernel.vectors.now(functools.reduce(Scalar.__and__, tests, ALWAYS))


def origin_of(op: Windowed, output: Sequence[Index]) -> list[Index]:
    """Returns where an output pixel's window starts in the input. It is negative in the padding."""
    return [at * stride - before for at, stride, before in zip(output, op.stride, op.padding)]


def patch_extents(op: Windowed, window: Sequence[int], block: Sequence[int]) -> list[int]:
    """Returns the input pixels under a block of output pixels, along each axis."""
    geometry = zip(block, op.stride, window, op.dilation)
    return [(count - 1) * stride + (taps - 1) * gap + 1 for count, stride, taps, gap in geometry]


@dataclass(frozen=True)
class PatchSource:
    """Where a patch lies in the input."""

    kernel: Kernel
    loaded: Operand | Prologue
    op: Conv
    batch: Index
    origin: list[Index]
    channel: Index

    @property
    def image(self) -> Buffer:
        assert isinstance(self.loaded, Operand)
        return self.kernel[self.loaded]

    @property
    def width(self) -> Index:
        return self.kernel.size(self.op.input.shape[-2])

    def each(self, extents: Sequence[int]) -> Iterator[tuple[Index, list[Index], Scalar]]:
        """Loops over the leading axes.

        Yields a number, its position, and whether that is in the input.
        """
        for count in loop(0, math.prod(extents)):
            position = [start + at for start, at in zip(self.origin, unravel(count, extents))]
            yield count, position, inside(self.kernel, position, self.op.input.shape[1:-1])

    def offset(self, position: Sequence[Index], channel: Index = 0) -> Index:
        return self.image.at.offset([self.batch, *position, self.channel + channel])


class Patch(ABC):
    """The input under a block, with its padding filled in, as `[*space][step]` unless it is
    planar.
    """

    is_planar = False

    def __init__(
        self, op: Conv, window: Sequence[int], block: Sequence[int], steps: int, lanes: int
    ) -> None:
        """`steps` of K cover one pixel's channels."""
        self.op, self.channels, self.lanes = op, cast(int, op.weight.shape[-2]), lanes
        self.extents = patch_extents(op, window, block)
        pixel = 1 if self.is_planar else steps
        self.strides = [math.prod(self.extents[axis + 1 :]) * pixel for axis in range(len(block))]
        self.channel_stride = math.prod(self.extents) if self.is_planar else 1
        self.size = math.prod(self.extents) * steps + lanes  # A vector may run over the end.
        taps = [
            (count, stride * dilation)
            for count, stride, dilation in zip(window, self.strides, op.dilation)
        ]
        nest = [(steps, self.channel_stride), *taps] if self.is_planar else [*taps, (steps, 1)]
        runs = merged([Run(*level) for level in nest])
        self.k_loops = cast(Loops, runs or [(1, 1)])

    def fill(
        self,
        kernel: Kernel,
        image: Operand | Prologue,
        batch: Index,
        corner: Sequence[Index],
        channel: Index,
    ) -> Memory:
        """Gathers the patch for the block at `corner`, from `channel` on."""
        origin = origin_of(self.op, corner)
        return self._filled(PatchSource(kernel, image, self.op, batch, origin, channel))

    @abstractmethod
    def _filled(self, source: PatchSource) -> Memory: ...


class PixelPatch(Patch):
    def _filled(self, source: PatchSource) -> Memory:
        kernel, patch = source.kernel, source.kernel.scratch(self.op.accumulator_dtype, self.size)
        *outer, width = self.extents
        left = source.origin[-1]
        first = minimum(maximum(-left, 0), width)
        stop = maximum(minimum(source.width - left, width), first)
        for line, position, present in source.each(outer):
            end = to_index(kernel.vectors.number(select(present, integer(stop), integer(first))))
            start = line * width * self.channels
            # In this order, since each may run on into the next.
            self._pad(patch, start, 0, first)
            for x in loop(first, end):
                for columns in vectors_along(kernel.vectors, self.channels):
                    pixel = [source.batch, *position, left + x]
                    points = [Point([*pixel, source.channel + at], mask) for at, mask in columns]
                    for (at, _), value in zip(
                        columns, load_each(kernel, source.loaded, points, patch.dtype)
                    ):
                        patch.store(start + x * self.channels + at, value)
            self._pad(patch, start, end, width)
        return patch

    def _pad(self, patch: Memory, start: Index, first: Index, stop: Index) -> None:
        for at in loop(first * self.channels, stop * self.channels, self.lanes):
            patch.store(start + at, number(self.op.fill, patch.dtype))


class PlanarPatch(Patch):
    is_planar = True

    def _filled(self, source: PatchSource) -> Memory:
        patch = source.kernel.scratch(self.op.accumulator_dtype, self.size)
        (*outer, width), left = self.extents, source.origin[-1]
        memory, vectors = source.image.memory, source.kernel.vectors
        # Planes are the caller's, so not in cache, and each masked load would wait its turn.
        for plane in loop(0, self.channels):
            for _, position, _ in source.each(outer):
                start = source.offset([maximum(at, 0) for at in (*position, left)], plane)
                for at in loop(0, width + self.lanes, self.lanes):
                    memory.prefetch(start + at)
        for plane in loop(0, self.channels):
            for line, position, present in source.each(outer):
                for at in loop(0, width, self.lanes):
                    column = vectors.counting(integer(left + at))
                    mask = (column >= 0) & (column < integer(source.width)) & present
                    value = memory.load(source.offset([*position, left + at], plane), mask)
                    patch.store(plane * self.channel_stride + line * width + at, value.widened())
        return patch
