"""The block tile for any GPU: panels in shared memory, and a block of totals in each thread.

A block is 16 × 8 threads. A thread has every 16th row and every 8th column of the tile, and reads
both panels a chunk of the depth at a time.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.index import Index
from torchkiln.lowering.gpu.mma import Multiplier, Step, Tile, Totals, multiply_add
from torchkiln.lowering.gpu.operands import CHUNKS, Chunk, Rows, below
from torchkiln.lowering.gpu.threads import SHARED, barrier, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, ThreadVectors, split
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.kernel import Kernel

DOWN, ACROSS = 16, CHUNKS
_PITCH = CHUNKS + 1  # In chunks, so that the same chunk of eight rows covers every bank.

_Filler = Callable[[], None]


def own_corner() -> tuple[Index, Index]:
    """This thread's first row and column."""
    return thread_number() // ACROSS, thread_number() % ACROSS


def zeros(rows: int, columns: int, dtype: DType) -> Totals:
    places = itertools.product(range(0, rows, DOWN), range(0, columns, ACROSS))
    return Totals(dict.fromkeys(places, number(0, dtype)), SCALARS)


class Panel:
    def __init__(self, kernel: Kernel, dtype: DType, rows: int) -> None:
        self.lanes, self._dtype = WIDEST // dtype.bytes, dtype
        self.depth, self._vectors = CHUNKS * self.lanes, ThreadVectors(self.lanes)
        self._memory = kernel.scratch(dtype, rows * _PITCH, SHARED, self.lanes)

    def elements(self, row: Index, chunk: Index) -> list[Scalar]:
        return split(self._memory.element(row * _PITCH + chunk), self.lanes)

    def put(self, row: Index, chunk: Index, value: Scalar) -> None:
        self._memory.store_element(row * _PITCH + chunk, self._vectors.splat(value.to(self._dtype)))

    def loader(self, rows: Rows, count: int) -> Callable[[Index, Scalar], _Filler]:
        """From a depth, and whether that is wanted, it starts loading into registers."""
        first, own = own_corner()
        chunks = [rows.source.row(rows.row_of(first + x)) for x in range(0, count, DOWN)]

        def start(depth: Index, wanted: Scalar) -> _Filler:
            found = (row(depth + own * self.lanes) for row in chunks)
            loaded = [rows.source.fetch(Chunk(at, x & wanted), self.lanes) for at, x in found]

            def fill() -> None:
                for i, value in enumerate(loaded):
                    self.put(first + i * DOWN, own, value)

            return fill

        return start


def multiplied(totals: Totals, left: Panel, right: Panel, step: Step = multiply_add) -> Totals:
    """Add `left @ rightᵀ`."""
    first_row, first_column = own_corner()

    def turn(chunk: Index, sums: list[Scalar]) -> list[Scalar]:
        lefts = {row: left.elements(first_row + row, chunk) for row in totals.own_rows}
        rights = {at: right.elements(first_column + at, chunk) for at in totals.own_columns}
        for i in range(left.lanes):
            terms = ((lefts[row][i], rights[column][i]) for row, column in totals.at)
            sums = SCALARS.evaluate([step(x, *term) for x, term in zip(sums, terms)])
        return sums

    return totals.holding(fold(SCALARS, (0, CHUNKS, 1), totals.values, turn))


def through_depth(
    totals: Totals,
    panels: Sequence[Panel],
    operands: Sequence[Rows],
    steps: tuple[Index, Index],
    step: Step = multiply_add,
) -> Totals:
    """From the first of `steps`, as many as the second. The next is loading while one is used."""
    (left, right), (first, count) = panels, steps
    extents = DOWN * len(totals.own_rows), ACROSS * len(totals.own_columns)
    loaders = list(map(Panel.loader, panels, operands, extents))

    def start(turn: Index) -> list[_Filler]:
        return [load((first + turn) * left.depth, below(turn, count)) for load in loaders]

    def publish(fillers: Sequence[_Filler]) -> None:
        for fill in fillers:
            fill()
        barrier()

    def advance(turn: Index, sums: list[Scalar]) -> list[Scalar]:
        fillers = start(turn + 1)
        sums = multiplied(totals.holding(sums), left, right, step).values
        barrier()
        publish(fillers)
        return sums

    publish(start(0))
    return totals.holding(fold(SCALARS, (0, count, 1), totals.values, advance))


def store_each(
    totals: Totals,
    limits: tuple[Index, Index],
    store: Callable[[Index, Index, Sequence[Scalar]], None],
    parts: int = 1,
) -> None:
    """Within so many rows and columns. The rows take turns in one copy of the epilogue."""
    (first_row, first_column), width = own_corner(), len(totals.own_columns)
    each = width // parts

    def turn(further: Index, sums: list[Scalar]) -> list[Scalar]:
        for _ in if_below(row := first_row + further, limits[0]):
            for i in range(each):
                for _ in if_below(column := first_column + i * ACROSS, limits[1]):
                    store(row, column, sums[i:width:each])
        return sums[width:] + sums[:width]

    fold(SCALARS, (0, DOWN * len(totals.own_rows), DOWN), totals.values, turn)


class RegisterBlocks(Multiplier):
    products_per_cycle, most_totals = 64, 32

    def __init__(self, dtype: DType, step: Step = multiply_add) -> None:
        super().__init__(dtype, dtype)
        self._step = step

    def compute(self, kernel: Kernel, tile: Tile) -> None:
        extents = tile.tiling.rows, tile.tiling.columns
        panels = [Panel(kernel, self.total, rows) for rows in extents]
        operands, steps = (tile.left, tile.right), (tile.first_step, tile.steps)
        totals = through_depth(zeros(*extents, self.total), panels, operands, steps, self._step)
        store_each(totals, (tile.rows, tile.columns), partial(tile.store, kernel), tile.parts)
