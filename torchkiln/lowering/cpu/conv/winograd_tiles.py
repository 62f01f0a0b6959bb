"""Transforming one of Winograd's tiles: from the input to its points, and from sums to outputs.

Memory holds a tile as `[point][channel]`. Each transform also prefetches for the next tile.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.sizes import Shape, Size, ceil_div
from torchkiln.lowering.cpu.conv.patches import inside
from torchkiln.lowering.cpu.conv.winograd_forms import Form
from torchkiln.lowering.cpu.conv.winograd_outliers import Energies, probes_along, weaker
from torchkiln.lowering.cpu.elementwise.prologues import load_each, streams_of
from torchkiln.lowering.kernels.control import branch, changed_if, fold, loop
from torchkiln.lowering.kernels.formulas import TOGETHER, Epilogue, Point
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.prologues import Prologue
from torchkiln.lowering.kernels.vectors import Mask

_CHUNK = 32  # Channels between the two halves of a transform, which stay in the first-level cache.
_LINE = CACHE_LINE // F32.bytes


@dataclass(frozen=True)
class Points:
    """Where a tile's points lie."""

    memory: Memory
    offset: Index
    pitch: int  # From one point to the next.
    to_next_tile: int


class Input(NamedTuple):
    image: Operand | Prologue
    channels: int
    energies: Energies


def _plane(sizes: Sequence[Size], fill: int) -> list[Size]:
    """Returns a height and a width. A 1-D signal counts as an image of one line."""
    return [fill] * (2 - len(sizes)) + list(sizes)


class WinogradTiling:
    def __init__(self, op: Conv, down: Form, across: Form) -> None:
        self.down, self.across, self.points = down, across, down.span * across.span
        self._op = op
        self._padding = (0, *op.padding)[-2:]
        self._given, self._made = (_plane(x.shape[1:-1], 1) for x in (op.input, op.type))
        counts = (ceil_div(size, form.side) for size, form in zip(self._made, (down, across)))
        self.grid: Shape = (op.type.shape[0], *counts)

    def _corner(self, kernel: Kernel, tile: Index) -> tuple[Index, Index, Index]:
        batch, y, x = unravel(tile, [kernel.size(size) for size in self.grid])
        return batch, y * self.down.side, x * self.across.side

    def _pixel(self, batch: Index, y: Index, x: Index) -> list[Index]:
        return [batch, y, x] if self._op.type.rank == 4 else [batch, x]

    def spare(self, kernel: Kernel) -> Memory:
        """Allocates scratch for half-transformed points, and after them a vector for the tile's
        energy.
        """
        return kernel.scratch(self._op.accumulator_dtype, (self.points + 1) * _CHUNK)

    def _origin(self, kernel: Kernel, tile: Index) -> tuple[Index, Index, Index]:
        """Returns where a tile's input starts. That is negative in the padding."""
        batch, top, left = self._corner(kernel, tile)
        return batch, top - self._padding[0], left - self._padding[1]

    def _is_inside(self, kernel: Kernel, top: Index, left: Index) -> Scalar:
        last = [top + (self.down.span - 1), left + (self.across.span - 1)]
        return inside(kernel, [top, left], self._given) & inside(kernel, last, self._given)

    def _line(
        self, kernel: Kernel, y: Index, left: Index, *, pads: bool
    ) -> tuple[list[tuple[Index, Index]], list[Scalar]]:
        """Returns the pixels to load for a line of a tile, and if it `pads` which of them exist."""
        places = [(y, left + x) for x in range(self.across.span)]
        if not pads:
            return places, []
        height, width = (kernel.size(size) for size in self._given)
        present = [inside(kernel, at, self._given) for at in places]
        return [(_within(row, height), _within(x, width)) for row, x in places], present

    def transform_integers(
        self, kernel: Kernel, image: Operand, tile: Index, target: Points
    ) -> None:
        """Transforms 8-bit pixels into 16 bits. That is exact, and so needs no guard."""
        memory, down, across = target.memory, self.down, self.across
        vectors, channels = memory.vectors, kernel.size(self._op.input.shape[-1])
        pixels, layout = replace(kernel[image].memory, vectors=vectors), kernel[image].at
        batch, top, left = self._origin(kernel, tile)

        def lines(*, pads: bool) -> None:
            for y in loop(0, down.span):
                places, present = self._line(kernel, top + y, left, pads=pads)
                starts = [layout.offset([*self._pixel(batch, *place), 0]) for place in places]
                for at in loop(0, channels, vectors.lanes):
                    mask = vectors.tail_mask(at, channels)
                    values = [pixels.load(start + at, mask).to(memory.dtype) for start in starts]
                    if pads:
                        values = [select(*pair, self._op.fill) for pair in zip(present, values)]
                    for x, value in enumerate(vectors.evaluate(across.input(values))):
                        memory.store(
                            target.offset + (y * across.span + x) * target.pitch + at, value
                        )

        is_inside = self._is_inside(kernel, top, left)
        branch(vectors, is_inside, *(partial(lines, pads=x) for x in (False, True)))
        for x in loop(0, across.span):
            column = [
                target.offset + (x + y * across.span) * target.pitch for y in range(down.span)
            ]
            for at in loop(0, channels, vectors.lanes):
                values = down.input([memory.load(point + at) for point in column])
                for point, value in zip(column, vectors.evaluate(values)):
                    memory.store(point + at, value)

    def transform_input(
        self,
        kernel: Kernel,
        source: Input,
        tile: Index,
        target: Points,
        spare: Memory,
    ) -> Scalar:
        """Returns whether the tile must be computed directly instead."""
        vectors, down, across = kernel.vectors, self.down, self.across
        (image, channels, energies), energy_at = source, self.points * _CHUNK
        batch, top, left = self._origin(kernel, tile)
        spare.store(energy_at, number(0, F32))
        is_inside = self._is_inside(kernel, top, left)

        # Lines come first: in many images they lie a power of two apart, and share cache sets.
        def lines(chunk: Index, *, pads: bool) -> None:
            for y in loop(0, down.span):
                places, present = self._line(kernel, top + y, left, pads=pads)
                for at, mask in _vectors(kernel, chunk, channels):
                    points = [Point([*self._pixel(batch, *place), at], mask) for place in places]
                    values: list[Scalar] = []
                    for start in range(0, across.span, TOGETHER):
                        values += load_each(kernel, image, points[start : start + TOGETHER])
                    if pads:
                        values = [select(test, value, 0) for test, value in zip(present, values)]
                    values = vectors.evaluate(values)
                    energy = energies.added(kernel, spare.load(energy_at), values, at, mask)
                    spare.store(energy_at, energy)
                    for i, value in enumerate(vectors.evaluate(across.input(values))):
                        spare.store((y * across.span + i) * _CHUNK + (at - chunk), value)
                for x in range(across.span, across.span + across.side):
                    ahead = self._pixel(batch, places[0][0], left + x)
                    for at in range(0, min(_CHUNK, channels), _LINE):
                        for stream in streams_of(image):
                            kernel[stream].prefetch([*ahead, chunk + at])

        for chunk in loop(0, channels, _CHUNK):
            branch(vectors, is_inside, *(partial(lines, chunk, pads=x) for x in (False, True)))
            for x in loop(0, across.span):
                column = [x + y * across.span for y in range(down.span)]
                for at, _ in _vectors(kernel, chunk, channels):
                    values = [spare.load(point * _CHUNK + (at - chunk)) for point in column]
                    for point, value in zip(column, vectors.evaluate(down.input(values))):
                        target.memory.store(target.offset + point * target.pitch + at, value)
                for point in column:
                    _prefetch_next(target, target.offset + point * target.pitch + chunk, channels)
        whole = vectors.across("sum", spare.load(energy_at))
        return vectors.now(energies.is_unsafe(whole, self._weakest_probe(kernel, source, tile)))

    def _weakest_probe(self, kernel: Kernel, source: Input, tile: Index) -> Scalar:
        """Returns the least energy of any probe.

        A probe in the padding moves to the nearest pixel, which is in the same windows.
        """
        vectors, (batch, top, left) = kernel.vectors, self._origin(kernel, tile)
        height, width = (kernel.size(size) for size in self._given)
        rows, columns = probes_along(self.down), probes_along(self.across)

        def along_line(row: Index, carried: list[Scalar]) -> list[Scalar]:
            y = _within(top + row, height)
            pixels = [self._pixel(batch, y, _within(left + x, width)) for x in columns]

            def add(at: Index, accs: list[Scalar]) -> list[Scalar]:
                mask = vectors.tail_mask(at, source.channels)
                values = load_each(kernel, source.image, [Point([*x, at], mask) for x in pixels])
                pairs = zip(accs, vectors.evaluate(values))
                return [source.energies.added(kernel, total, [x], at, mask) for total, x in pairs]

            zeros = [number(0, F32)] * len(pixels)
            accs = fold(vectors, (0, source.channels, vectors.lanes), zeros, add)
            return [reduce(weaker, [vectors.across("sum", x) for x in accs], carried[0])]

        bounds = rows.start, rows.stop, rows.step
        return vectors.first(fold(vectors, bounds, [number(math.nan, F32)], along_line)[0])

    def copy_input(self, kernel: Kernel, source: Input, tile: Index, target: Points) -> None:
        """Copies a tile's pixels as they are, each into the place of a point."""
        batch, top, left = self._origin(kernel, tile)
        height, width = (kernel.size(size) for size in self._given)
        for point in loop(0, self.points):
            y, x = top + point // self.across.span, left + point % self.across.span
            present = inside(kernel, [y, x], self._given)
            pixel = self._pixel(batch, _within(y, height), _within(x, width))
            for at in loop(0, source.channels, kernel.vectors.lanes):
                mask = kernel.vectors.tail_mask(at, source.channels)
                (value,) = load_each(kernel, source.image, [Point([*pixel, at], mask)])
                target.memory.store(
                    target.offset + point * target.pitch + at, select(present, value, 0)
                )

    def transform_output(
        self,
        kernel: Kernel,
        epilogue: Epilogue,
        channels: tuple[Index, Index],
        total: int,
        tile: Index,
        sums: Points,
        spare: Memory,
        is_direct: Scalar | None = None,
    ) -> None:
        """Transforms a tile's sums and stores them, for a range of `channels` out of `total`.

        If the tile `is_direct`, `sums` hold its outputs already, each in the place of a point.
        """
        vectors, down, across = kernel.vectors, self.down, self.across
        batch, top, left = self._corner(kernel, tile)
        height, width = (kernel.size(size) for size in self._made)
        is_even = isinstance(width, int) and width % across.side == 0
        (first, stop), held = channels, min(sums.pitch, total)
        for chunk in loop(first, stop, _CHUNK):
            for x in loop(0, across.span):
                start = sums.offset + x * sums.pitch - first
                lines = [start + y * across.span * sums.pitch for y in range(down.span)]
                for at, _ in _vectors(kernel, chunk, total, stop):
                    values = [sums.memory.load(line + at) for line in lines]
                    for i, value in enumerate(vectors.evaluate(down.output(values))):
                        spare.store((i * across.span + x) * _CHUNK + (at - chunk), value)
                for line in lines:
                    _prefetch_next(sums, line + chunk, held)
            for y in loop(0, minimum(height - top, down.side)):
                for at, mask in _vectors(kernel, chunk, total, stop):
                    row = y * (across.span * _CHUNK) + (at - chunk)
                    values = [spare.load(row + x * _CHUNK) for x in range(across.span)]
                    line = sums.offset + y * (across.span * sums.pitch) + (at - first)
                    direct = partial(_loads, sums, line, across.side)
                    outputs, points = vectors.evaluate(across.output(values)), []
                    if is_direct is not None:
                        outputs = changed_if(vectors, is_direct, outputs, direct)
                    for i, value in enumerate(outputs):
                        below = None if is_even or i == 0 else (left + i, width)
                        column = left + i if below is None else minimum(left + i, width - 1)
                        position = [*self._pixel(batch, top + y, column), at]
                        points.append(Point(position, mask, [value], below))
                    epilogue.store_each(kernel, points)
                for i in range(across.side):
                    ahead = self._pixel(batch, top + y, left + (across.side + i))
                    epilogue.prefetch(kernel, ahead, chunk, min(_CHUNK, held))


def _loads(points: Points, first: Index, count: int) -> list[Scalar]:
    return [points.memory.load(first + i * points.pitch) for i in range(count)]


def _within(position: Index, size: Index) -> Index:
    return minimum(maximum(position, 0), size - 1)


def _vectors(
    kernel: Kernel, chunk: Index, total: int, stop: Index | None = None
) -> Iterator[tuple[Index, Mask]]:
    end = minimum(chunk + _CHUNK, total if stop is None else stop)
    for at in loop(chunk, end, kernel.vectors.lanes):
        yield at, kernel.vectors.tail_mask(at, total)


def _prefetch_next(points: Points, offset: Index, channels: int) -> None:
    for at in range(0, min(_CHUNK, channels) if points.to_next_tile else 0, _LINE):
        points.memory.prefetch(offset + (points.to_next_tile + at))
