"""The register tile that serves matmul, convolution, attention and distances.

A tile is `rows × width` vector accumulators. Each step of K loop loads `width` vectors from
a packed panel, broadcasts one element from each row, and updates every accumulator.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from torchkiln.common.cpus import CACHE_LINE, Machine
from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect.scalar import Scalar, combine, number, select
from torchkiln.ir.index import Index, maximum, minimum
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.gemm.encodings import Elements, Encoding
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import Vectors, integer

MOST_UNROLLED = 7  # Steps of K.
_MOST_ROWS = 8  # Each row keeps its address in a general register.
_NEON_REGISTERS = 32
WIDENING_REGISTERS = 4  # For narrow weights.
_ELEMENTS = Elements()

# From an accumulator, a broadcast row element and a panel vector, the new accumulator.
Step = Callable[[Vectors, Scalar, Scalar, Scalar], Scalar]


def pitch_for(length: int) -> int:
    """Returns the stride for rows of f32 in scratch.

    An odd number of cache lines keeps the rows out of each other's cache sets.
    """
    line = CACHE_LINE // F32.bytes
    return (ceil_div(length, line) | 1) * line


def multiply_add(vectors: Vectors, total: Scalar, element: Scalar, weight: Scalar) -> Scalar:
    return vectors.fma(element, weight, total)


class TileShape(NamedTuple):
    """The part of a register tile that a schedule chooses."""

    rows: int
    width: int  # In vectors.


@dataclass(frozen=True)
class RegisterTile:
    IS_AMX: ClassVar[bool] = False  # It then needs evenly spaced rows, and all of K at once.
    SHORT_HEIGHTS: ClassVar[tuple[int, ...]] = (2, 1)  # For the last of a dynamic number of rows.

    rows: int
    width: int  # In vectors.
    lanes: int
    step: Step = multiply_add
    dtype: DType = F32
    encoding: Encoding = _ELEMENTS
    reduction: str = "sum"  # That `step` does.
    is_dot_product: bool = False  # Whether `step` is one instruction, as an FMA is.

    @property
    def columns(self) -> int:
        return self.width * self.lanes

    @property
    def shape(self) -> TileShape:
        return TileShape(self.rows, self.width)

    def zeros(self, rows: int) -> list[Scalar]:
        return [number(0, self.dtype)] * (rows * self.width)

    def multiply(
        self,
        kernel: Kernel,
        source: Memory,
        rows: Sequence[Index],
        k_loops: Sequence[tuple[Index, Index]],
        panel: Panel,
    ) -> Iterable[Scalar]:
        """Returns `width` vectors of sums for each row."""
        return accumulate(self, source, rows, k_loops, panel)

    def advance(
        self,
        sums: Sequence[Scalar],
        source: Memory,
        rows: Sequence[Index],
        panel: Memory,
        at: Index,
    ) -> list[Scalar]:
        """Does one step of K, with the elements at `rows` and the weights from `at` on."""
        vectors, news = source.vectors, list[Scalar]()
        weights = [self.encoding.load(panel, at + v * self.lanes) for v in range(self.width)]
        for row in rows:
            element = vectors.splat(source.element(row))
            for weight in weights:
                news.append(vectors.now(self.step(vectors, sums[len(news)], element, weight)))
        return news

    def goes_by_lanes(self, panel: Memory, rows: int) -> bool:
        widening = WIDENING_REGISTERS * (self.dtype is F32 and panel.dtype is not F32)
        has_room = rows * (self.width + 1) + 2 + widening <= _NEON_REGISTERS
        is_fma = self.step is multiply_add and self.dtype is F32
        return panel.vectors.by_lane and has_room and (is_fma or self.is_dot_product)

    def advance_by_lanes(
        self,
        sums: Sequence[Scalar],
        source: Memory,
        rows: Sequence[Index],
        panel: Memory,
        at: Index,
    ) -> list[Scalar]:
        """Does a step for each lane of one vector from each row."""
        vectors, news = source.vectors, list(sums)
        elements = [source.load(row) for row in rows]
        for lane, v in itertools.product(range(self.lanes), range(self.width)):
            weight = self.encoding.load(panel, at + (lane * self.columns + v * self.lanes))
            for row, own in enumerate(elements):
                element, place = (
                    vectors.shuffle(own, own, [lane] * self.lanes),
                    row * self.width + v,
                )
                news[place] = vectors.now(self.step(vectors, news[place], element, weight))
        return news

    def accs(self, _vectors: Vectors, sums: Sequence[Scalar], _rows: int) -> list[Scalar]:
        """Rearranges the sums as `advance` keeps them into `width` vectors for each row."""
        return list(sums)

    @staticmethod
    def candidates(machine: Machine, *, parts: int = 1, spare: int = 0) -> list[RegisterTile]:
        """Returns a tile of each width, the widest first. `spare` registers are left free."""
        tiles = []
        for width in range(max(machine.registers // 8, parts) // parts * parts, 0, -parts):
            rows = (machine.registers - width - 2 - spare) // width
            tiles.append(
                RegisterTile(min(rows, _MOST_ROWS + 4 * (width == 1)), width, machine.lanes)
            )
        return tiles

    @staticmethod
    def ranked(
        machine: Machine, columns: int, *, parts: int = 1, spare: int = 0
    ) -> list[RegisterTile]:
        """Returns the candidates, starting with the widest that wastes few lanes on `columns`."""
        tiles, vectors = (
            RegisterTile.candidates(machine, parts=parts, spare=spare),
            ceil_div(columns, machine.lanes),
        )
        return sorted(tiles, key=lambda tile: tile.cost(vectors * parts))

    def cost(self, vectors: int) -> float:
        """Estimates the cost of a row of `vectors`.

        A narrow tile needs more loads for each product.
        """
        return (
            ceil_div(vectors, self.width)
            * self.width
            * {1: 1.8, 2: 1.1, 3: 1.02}.get(self.width, 1)
        )

    def cover(
        self, count: Index, tiles: tuple[Index, Index] | None = None
    ) -> Iterator[tuple[Index, list[Index]]]:
        """Loops over the tiles for `count` rows, or a range of them. Yields each one's number and
        rows.

        A static count is split evenly. Otherwise short tiles take the last rows: clamping rows
        instead would cost address registers, and LLVM then spills accumulators.
        """
        if not isinstance(count, int):
            whole = count // self.rows
            start: Index = 0
            if tiles:
                start, count = (self.first_row(count, tile) for tile in tiles)
            for height in (self.rows, *(x for x in self.SHORT_HEIGHTS if x < self.rows)):
                stop = start + (count - start) // height * height
                for first in loop(start, stop, height):
                    yield (
                        first // height if height == self.rows else whole,
                        [first + i for i in range(height)],
                    )
                start = stop
            return
        total = self.count(count)
        first, end = tiles or (0, total)
        height, taller = divmod(count, total)
        for tile in loop(first, minimum(end, taller)) if taller else ():
            yield tile, [tile * (height + 1) + i for i in range(height + 1)]
        for tile in loop(maximum(first, taller) if taller else first, minimum(end, total)):
            yield tile, [tile * height + (taller + i) for i in range(height)]

    def first_row(self, count: Index, tile: Index) -> Index:
        """Returns a tile's first row, as `cover` divides them."""
        if not isinstance(count, int):
            return minimum(tile * self.rows, count)
        height, taller = divmod(count, self.count(count))
        return minimum(tile * height + minimum(tile, taller), count)

    def count(self, rows: int) -> int:
        return ceil_div(rows, self.rows)


@dataclass(frozen=True)
class Panel:
    """Weights as `[K][tile columns]`, from `offset` on."""

    memory: Memory
    offset: Index
    # Where to prefetch from, and how many tiles share the work of fetching the next panel.
    ahead: Index | None = None
    sharers: int = 1
    upcoming: Memory | None = None  # What `ahead` is an offset in, if not `memory`.


def accumulate(
    tile: RegisterTile,
    source: Memory,
    rows: Sequence[Index],
    k_loops: Sequence[tuple[Index, Index]],
    panel: Panel,
) -> list[Scalar]:
    """Runs one tile. `rows` are offsets in `source`; `k_loops` is nested (count, stride) loops."""
    vectors = source.vectors
    share = ceil_div(tile.columns, panel.sharers)
    line = CACHE_LINE // panel.memory.unit_bytes

    def steps(
        accs: list[Scalar], offset: Index, stride: Index, first: Index, count: int
    ) -> list[Scalar]:
        if panel.ahead is not None:
            for at in range(0, count * share, line):
                (panel.upcoming or panel.memory).prefetch(panel.ahead + first * share + at)
        starts = [row + offset for row in rows]
        base = panel.offset + first * tile.columns
        if tile.goes_by_lanes(panel.memory, len(rows)) and (stride, count) == (1, tile.lanes):
            return tile.advance_by_lanes(accs, source, starts, panel.memory, base)

        def step(k: Index, sums: list[Scalar]) -> list[Scalar]:
            elements = [start + stride * k for start in starts]
            return tile.advance(sums, source, elements, panel.memory, base + k * tile.columns)

        return fold(vectors, (0, count, 1), accs, step, unroll="full")

    def nest(level: int, accs: list[Scalar], offset: Index, first: Index) -> list[Scalar]:
        count, stride = k_loops[level]
        first = first * count
        if level + 1 < len(k_loops):
            return fold(
                vectors,
                (0, count, 1),
                accs,
                lambda i, t: nest(level + 1, t, offset + i * stride, first + i),
            )
        unroll = _unrolling(count)
        whole = count // unroll * unroll

        def turn(size: int, k: Index, sums: list[Scalar]) -> list[Scalar]:
            return steps(sums, offset + k * stride, stride, first + k, size)

        for bounds in ((0, whole, unroll), (whole, count, 1)):
            accs = fold(vectors, bounds, accs, partial(turn, bounds[2]))
        return accs

    return tile.accs(vectors, nest(0, tile.zeros(len(rows)), 0, 0), len(rows))


def _unrolling(count: Index) -> int:
    if not isinstance(count, int):
        return 4
    return next((n for n in (4, 3, 5, MOST_UNROLLED, 2) if count % n == 0), 2) if count > 1 else 1


@dataclass(frozen=True)
class AccumulatorBuffer:
    """Accumulators kept in scratch as `[row][tile columns]`, between blocks of K."""

    tile: RegisterTile
    memory: Memory
    offset: Index = 0

    def place(self, row: Index, vector: Index) -> Index:
        return self.offset + row * self.tile.columns + vector * self.tile.lanes

    def save(self, rows: Sequence[Index], accs: Iterable[Scalar]) -> None:
        places = (self.place(row, v) for row in rows for v in range(self.tile.width))
        for place, total in zip(places, accs):
            self.memory.store(place, total)

    def row(self, row: Index) -> list[Scalar]:
        return [self.memory.load(self.place(row, vector)) for vector in range(self.tile.width)]

    def add(self, rows: Sequence[Index], accs: Iterable[Scalar], block: Index) -> None:
        """Adds one block of K. Each block sums from zero, which rounds less than one long sum."""
        if block != 0:
            is_first = self.memory.vectors.now(integer(block).equals(0))
            olds = (select(is_first, 0, old) for row in rows for old in self.row(row))
            accs = (combine(self.tile.reduction, old, new) for old, new in zip(olds, accs))
        self.save(rows, accs)
