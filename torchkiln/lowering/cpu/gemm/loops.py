"""A block of rows times a run of weight panels: the loops that matmul and convolution share."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torchkiln.dialect import Op
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.sizes import Size, ceil_div, largest_divisor
from torchkiln.lowering.cpu.gemm.register_tile import Panel, Parked, Tile, accumulate
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.formulas import TOGETHER, Point
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory

Loops = Sequence[tuple[Index, Index]]  # Nested (count, stride).
Tiles = tuple[Index, Index] | None  # The first and the end, or all.
Finished = Sequence[tuple[list[Index], Sequence[Scalar]]]  # Rows' positions and totals.

BLOCK_BYTES = 64 << 10  # Of weights, to stay near the first-level cache while rows pass over them.
LEAST_FLOPS = 1 << 18  # In a piece of work.
_LEAST_TILES = 4  # That pass over a panel, or that make a line.
# Finishing a tile from its registers unrolls the epilogue, which takes longer to compile. It pays
# in an op of some size whose depth is so small that the epilogue is a fair share of the time.
_SHALLOW = 160
_WORTH_UNROLLING = 1 << 21


def split_depth(depth: Loops, limit: int) -> tuple[Loops, Loops]:
    """Outer loops over blocks, and inner ones of about `limit` steps at most."""
    steps = 1
    for level in reversed(range(len(depth))):
        count, stride = depth[level]
        if not isinstance(count, int):
            break
        if steps * count > limit:
            part = largest_divisor(count, limit // steps, -(-limit // steps // 4)) or count
            outer, inner = (count // part, stride * part), (part, stride)
            return [*depth[:level], outer], [
                *[inner] * (part > 1 or steps == 1),
                *depth[level + 1 :],
            ]
        steps *= count
    return [], depth


class _Members(NamedTuple):
    """The rows of one tile."""

    number: Index
    first: Index
    height: int
    position: Callable[[Index], list[Index]]  # Of its nth row.


@dataclass(frozen=True)
class Block:
    """Rows as positions in a box, of at most these sides."""

    tile: Tile
    sides: Sequence[int]

    @property
    def rows(self) -> int:
        return math.prod(self.sides)

    @property
    def _keeps_to_lines(self) -> bool:
        """Then a tile's rows are evenly spaced, and finding them takes no division."""
        return len(self.sides) > 1 and self.sides[-1] >= _LEAST_TILES * self.tile.rows

    @property
    def tiles(self) -> int:
        line = self.sides[-1] if self._keeps_to_lines else self.rows
        return self.rows // line * self.tile.count(line)

    def cover(self, extents: Sequence[Index], tiles: Tiles) -> Iterator[_Members]:
        if not self._keeps_to_lines:
            for number, rows in self.tile.cover(_product(extents), tiles):
                yield _Members(number, rows[0], len(rows), partial(_nth, [], rows[0], extents))
            return
        (*outer, width), each = extents, self.tile.count(self.sides[-1])
        first, stop = ((x + (each - 1)) // each for x in tiles or (0, self.tiles))
        for line in loop(first, minimum(stop, _product(outer))):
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


class Pieces:
    """Divides a block's products by panel, and for a machine with many cores by rows too."""

    def __init__(
        self,
        launch: CpuLaunch,
        block: Block,
        depth: int,
        panels: Size,
        *,
        keeps_blocks: bool = False,
    ) -> None:
        """If it `keeps_blocks`, workers share a block only where there are too few."""
        flops = 2 * block.tile.rows * depth * block.tile.columns
        self._panels = panels
        self._tiles = min(block.tiles, max(-(-LEAST_FLOPS // flops), _LEAST_TILES))
        self._parts = -(-block.tiles // self._tiles)
        self._together = max(LEAST_FLOPS // (flops * block.tiles), 1)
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
class Product:
    kernel: Kernel
    block: Block
    source: Memory
    depth: Loops
    weights: Memory
    sharers: int  # The tiles that typically pass over a panel, and so prefetch the next. Or 0.
    light_flops: int = 0  # Of the whole op, if its epilogue is light enough to unroll.

    def run(
        self,
        pieces: Iterator[Piece],
        extents: Sequence[Index],
        row_offset: Callable[[list[Index]], Index],
        finish: Callable[[Index, Finished], None],
        prefetch: Callable[[Index, list[Index]], None] | None = None,
    ) -> None:
        """For each piece: multiply, then `finish(panel, rows)` a few rows at a time.

        A tile first calls `prefetch(panel, row)` for each row that it is to finish.
        """
        tile = self.block.tile
        outer, inner = split_depth(self.depth, BLOCK_BYTES // (tile.columns * 4))
        blocks, block_steps = (_product([count for count, _ in x]) for x in (outer, inner))
        is_shallow = blocks == 1 and isinstance(block_steps, int) and block_steps <= _SHALLOW
        parked = None
        if not (is_shallow and self.light_flops >= _WORTH_UNROLLING):
            held = tile.rows if blocks == 1 else self.block.rows
            parked = Parked(tile, self.kernel.scratch(tile.dtype, held * tile.columns))
        for panel, offset, tiles in pieces:
            for block in loop(0, blocks):
                places = unravel(block, [count for count, _ in outer])
                shift = sum((place * stride for place, (_, stride) in zip(places, outer)), 0)
                start = offset + block * block_steps * tile.columns
                for members in self.block.cover(extents, tiles):
                    rows = [members.position(i) for i in range(members.height)]
                    if prefetch:
                        for _ in if_below(blocks - 2, block):
                            for row in rows:
                                prefetch(panel, row)
                    weights = self._panel(start, block_steps, members.number)
                    starts = [row_offset(row) + shift for row in rows]
                    multiply = partial(accumulate, tile, self.source, starts, inner, weights)
                    if parked is None:
                        totals = multiply()
                        for i, row in enumerate(rows):
                            finish(panel, [(row, totals[i * tile.width : (i + 1) * tile.width])])
                        continue
                    first = 0 if blocks == 1 else members.first
                    slots = [first + i for i in range(members.height)]
                    parked.add(slots, multiply(), block)
                    for _ in if_below(blocks - 2, block):
                        self._finish_parked(parked, first, members, partial(finish, panel))

    def _panel(self, start: Index, steps: Index, tile: Index) -> Panel:
        columns, sharers = self.block.tile.columns, self.sharers
        if not sharers:
            return Panel(self.weights, start)
        share = minimum(tile, sharers - 1) * -(-columns // sharers)
        return Panel(self.weights, start, start + steps * (columns + share), sharers)

    def _finish_parked(
        self, parked: Parked, first: Index, members: _Members, finish: Callable[[Finished], None]
    ) -> None:
        count = 1 if self.light_flops else min(-(-TOGETHER // parked.tile.width), members.height)
        for start in loop(0, members.height, count):
            # The last few overlap those before them.
            start = minimum(start, members.height - count) if members.height % count else start
            nths = [start + i for i in range(count)]
            finish([(members.position(nth), parked.row(first + nth)) for nth in nths])


def leaves_cache(launch: CpuLaunch, op: Op) -> bool:
    """Whether its result is so large that stores need a prefetch."""
    return launch.estimate(op.type.count) * op.type.dtype.bytes > launch.machine.l2_bytes // 2


def _product(counts: Sequence[Index]) -> Index:
    return functools.reduce(operator.mul, counts, 1)


def points_of(
    kernel: Kernel, rows: Finished, panel: Index, columns: Size, parts: int = 1, start: Index = 0
) -> list[Point]:
    """Each vector of the finished rows. One that lies past the end stands in for the last."""
    lanes, total, width = kernel.vectors.lanes, kernel.size(columns), len(rows[0][1]) // parts
    is_whole = isinstance(total, int) and total % (width * lanes) == 0
    points = []
    for position, totals in rows:
        for vector in range(width):
            column, below = (panel * width + vector) * lanes, None
            if vector and not is_whole:
                column, below = minimum(column, (total - 1) // lanes * lanes), (column, total)
            mask = kernel.vectors.tail_mask(column, total)
            points.append(Point([*position, start + column], mask, totals[vector::width], below))
    return points
