"""The loop nest that matmul and convolution share: a block of rows times panels of weights."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, index_product, maximum, minimum, unravel
from torchkiln.ir.sizes import Size, ceil_div
from torchkiln.lowering.cpu.gemm.register_tile import (
    AccumulatorBuffer,
    Panel,
    RegisterTile,
)
from torchkiln.lowering.cpu.gemm.schedule import GemmSchedule, Loops, split_k, trip_count
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.formulas import TOGETHER, Point
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory

Tiles = tuple[Index, Index] | None  # The first and the end, or all.
Finished = Sequence[tuple[list[Index], Sequence[Scalar]]]  # Rows' positions and accumulators.

_LEAST_TILES = 4  # That pass over a panel, or that make a line.


class _Members(NamedTuple):
    """The rows of one tile."""

    number: Index
    first: Index
    height: int
    position: Callable[[Index], list[Index]]  # Of its nth row.


@dataclass(frozen=True)
class Block:
    """A block of rows, seen as the positions in a box with at most these sides."""

    tile: RegisterTile
    sides: Sequence[int]

    @property
    def rows(self) -> int:
        return math.prod(self.sides)

    @property
    def _keeps_to_lines(self) -> bool:
        """Whether tiles stay within one line of the box.

        Finding their rows then takes no division.
        """
        is_wide = self.sides[-1] >= _LEAST_TILES * self.tile.rows
        return len(self.sides) > 1 and (is_wide or self.tile.IS_AMX)

    @property
    def tiles(self) -> int:
        line = self.sides[-1] if self._keeps_to_lines else self.rows
        return self.rows // line * self.tile.count(line)

    def cover(self, extents: Sequence[Index], tiles: Tiles) -> Iterator[_Members]:
        if not self._keeps_to_lines:
            for number, rows in self.tile.cover(index_product(extents), tiles):
                yield _Members(number, rows[0], len(rows), partial(_nth, [], rows[0], extents))
            return
        (*outer, width), each = extents, self.tile.count(self.sides[-1])
        first, stop = ((x + (each - 1)) // each for x in tiles or (0, self.tiles))
        for line in loop(first, minimum(stop, index_product(outer))):
            start = unravel(line, outer)
            for number, rows in self.tile.cover(width):
                position = partial(_nth, start, rows[0], [width])
                yield _Members(line * each + number, line * width + rows[0], len(rows), position)


def _nth(start: list[Index], first: Index, extents: Sequence[Index], nth: Index) -> list[Index]:
    return [*start, *unravel(first + nth, extents)]


class Piece(NamedTuple):
    panel: Index
    offset: Index  # Of its weights.
    tiles: Tiles = None
    upcoming: tuple[Memory, Index] | None = None  # The next weights, if they do not follow these.


class Pieces:
    """Divides a block's products by panel, and for a machine with many cores by rows too."""

    def __init__(
        self, launch: CpuLaunch, block: Block, k_size: int, panels: Size, keeps_blocks: bool = False
    ) -> None:
        flops, least = (
            2 * block.tile.rows * k_size * block.tile.columns,
            launch.machine.least_task_flops,
        )
        self._panels = panels
        launch.uses_amx = block.tile.IS_AMX
        self._tiles = min(block.tiles, max(ceil_div(least, flops), _LEAST_TILES))
        self._parts = ceil_div(block.tiles, self._tiles)
        self._together = max(least // (flops * block.tiles), 1)
        groups = ceil_div(panels, self._together)
        if keeps_blocks and isinstance(groups, int):
            launch.divide_places(1, groups * self._parts)
        else:
            launch.divide_places(groups, self._parts)

    def own(self, kernel: Kernel, offset_of: Callable[[Index], Index]) -> Iterator[Piece]:
        (first, stop), parts = kernel.run, self._parts
        end = minimum(((stop - 1) // parts + 1) * self._together, kernel.size(self._panels))
        for panel in loop(first // parts * self._together, end):
            tiles = None
            if parts > 1:
                start = maximum(first - panel * parts, 0)
                tiles = start * self._tiles, (stop - panel * parts) * self._tiles
            yield Piece(panel, offset_of(panel), tiles)


@dataclass(frozen=True)
class GemmLoops:
    """The loops over panels, blocks of K and register tiles, for one block of rows."""

    kernel: Kernel
    schedule: GemmSchedule
    block: Block
    source: Memory
    k_loops: Loops
    weights: Memory
    has_light_epilogue: bool = False

    def run(
        self,
        pieces: Iterator[Piece],
        extents: Sequence[Index],
        row_offset: Callable[[list[Index]], Index],
        finish: Callable[[Index, Finished], None],
        prefetch: Callable[[Index, list[Index]], None] | None = None,
    ) -> None:
        """Multiplies each piece, and calls `finish(panel, rows)` on a few rows at a time.

        A tile first calls `prefetch(panel, row)` for each row that it is to finish.
        """
        tile = self.block.tile
        outer, inner = split_k(self.k_loops, sys.maxsize if tile.IS_AMX else self.schedule.k_block)
        blocks, block_steps = trip_count(outer), trip_count(inner)
        parked = None
        if not (self.schedule.unrolls_epilogue and self.has_light_epilogue and blocks == 1):
            held = tile.rows if blocks == 1 else self.block.rows
            parked = AccumulatorBuffer(tile, self.kernel.scratch(tile.dtype, held * tile.columns))
        for panel, offset, tiles, upcoming in pieces:
            for block in loop(0, blocks):
                places = unravel(block, [count for count, _ in outer])
                shift = sum((place * stride for place, (_, stride) in zip(places, outer)), 0)
                for members in self.block.cover(extents, tiles):
                    rows = [members.position(i) for i in range(members.height)]
                    if prefetch:
                        for _ in if_below(blocks - 2, block):
                            for row in rows:
                                prefetch(panel, row)
                    weights = self._panel(
                        offset, block * block_steps, block_steps, members.number, upcoming
                    )
                    starts = [row_offset(row) + shift for row in rows]
                    multiply = partial(
                        tile.multiply, self.kernel, self.source, starts, inner, weights
                    )
                    if parked is None:
                        accs = list(multiply())
                        for i, row in enumerate(rows):
                            finish(panel, [(row, accs[i * tile.width : (i + 1) * tile.width])])
                        continue
                    first = 0 if blocks == 1 else members.first
                    slots = [first + i for i in range(members.height)]
                    parked.add(slots, multiply(), block)
                    for _ in if_below(blocks - 2, block):
                        self._finish_parked(parked, first, members, partial(finish, panel))

    def _panel(
        self,
        offset: Index,
        first: Index,
        steps: Index,
        tile: Index,
        upcoming: tuple[Memory, Index] | None,
    ) -> Panel:
        """Returns `steps` of a panel from `first` on, with this tile's share to prefetch."""
        columns, sharers = self.block.tile.columns, self.schedule.prefetching_tiles
        start = offset + first * columns
        if not sharers:
            return Panel(self.weights, start)
        share = minimum(tile, sharers - 1) * ceil_div(columns, sharers)
        if upcoming:
            return Panel(
                self.weights,
                start,
                upcoming[1] + first * columns + steps * share,
                sharers,
                upcoming[0],
            )
        return Panel(self.weights, start, start + steps * (columns + share), sharers)

    def _finish_parked(
        self,
        parked: AccumulatorBuffer,
        first: Index,
        members: _Members,
        finish: Callable[[Finished], None],
    ) -> None:
        together = 1 if self.has_light_epilogue else ceil_div(TOGETHER, parked.tile.width)
        count = min(together, members.height)
        for start in loop(0, members.height, count):
            # The last few overlap those before them.
            start = minimum(start, members.height - count) if members.height % count else start
            nths = [start + i for i in range(count)]
            finish([(members.position(nth), parked.row(first + nth)) for nth in nths])


def points_of(
    kernel: Kernel, rows: Finished, panel: Index, columns: Size, parts: int = 1, start: Index = 0
) -> list[Point]:
    """Returns a point for each vector of the finished rows. One past the end repeats the last."""
    lanes, total, width = kernel.vectors.lanes, kernel.size(columns), len(rows[0][1]) // parts
    is_whole = isinstance(total, int) and total % (width * lanes) == 0
    points = []
    for position, accs in rows:
        for vector in range(width):
            column, below = (panel * width + vector) * lanes, None
            if vector and not is_whole:
                column, below = minimum(column, (total - 1) // lanes * lanes), (column, total)
            mask = kernel.vectors.tail_mask(column, total)
            points.append(Point([*position, start + column], mask, accs[vector::width], below))
    return points
