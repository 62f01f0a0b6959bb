"""The block tile for a GPU without matrix units: each thread multiplies a block in registers.

A block is 16 × 8 threads. A thread has every 16th row and every 8th column of the tile, and reads
both panels a chunk of K at a time.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.index import Index
from torchkiln.lowering.gpu.mma import Accumulators, BlockTile, Mma, Step, multiply_add
from torchkiln.lowering.gpu.operands import CHUNKS, Chunk, TileRows, below
from torchkiln.lowering.gpu.threads import SHARED, barrier, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, ThreadVectors, split
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.kernel import Kernel

DOWN, ACROSS = 16, CHUNKS
_PITCH = CHUNKS + 1  # In chunks, so that the same chunk of eight rows covers every bank.

_Filler = Callable[[], None]


def own_corner() -> tuple[Index, Index]:
    """Returns this thread's first row and column."""
    return thread_number() // ACROSS, thread_number() % ACROSS


def zeros(rows: int, columns: int, dtype: DType) -> Accumulators:
    places = itertools.product(range(0, rows, DOWN), range(0, columns, ACROSS))
    return Accumulators(dict.fromkeys(places, number(0, dtype)), SCALARS)


class SharedPanel:
    def __init__(self, kernel: Kernel, dtype: DType, rows: int) -> None:
        self.lanes, self._dtype = WIDEST // dtype.bytes, dtype
        self.k_size, self._vectors = CHUNKS * self.lanes, ThreadVectors(self.lanes)
        self._memory = kernel.scratch(dtype, rows * _PITCH, SHARED, self.lanes)

    def elements(self, row: Index, chunk: Index) -> list[Scalar]:
        return split(self._memory.element(row * _PITCH + chunk), self.lanes)

    def put(self, row: Index, chunk: Index, value: Scalar) -> None:
        self._memory.store_element(row * _PITCH + chunk, self._vectors.splat(value.to(self._dtype)))

    def loader(self, rows: TileRows, count: int) -> Callable[[Index, Scalar], _Filler]:
        """Returns a function that starts loading the step at a position along K into registers."""
        first, own = own_corner()
        chunks = [rows.source.row(rows.row_of(first + x)) for x in range(0, count, DOWN)]

        def start(k: Index, wanted: Scalar) -> _Filler:
            found = (row(k + own * self.lanes) for row in chunks)
            loaded = [rows.source.fetch(Chunk(at, x & wanted), self.lanes) for at, x in found]

            def fill() -> None:
                for i, value in enumerate(loaded):
                    self.put(first + i * DOWN, own, value)

            return fill

        return start


def multiplied(
    accs: Accumulators, left: SharedPanel, right: SharedPanel, step: Step = multiply_add
) -> Accumulators:
    """Adds `left @ rightᵀ`."""
    first_row, first_column = own_corner()

    def turn(chunk: Index, sums: list[Scalar]) -> list[Scalar]:
        lefts = {row: left.elements(first_row + row, chunk) for row in accs.own_rows}
        rights = {at: right.elements(first_column + at, chunk) for at in accs.own_columns}
        for i in range(left.lanes):
            terms = ((lefts[row][i], rights[column][i]) for row, column in accs.at)
            sums = SCALARS.evaluate([step(x, *term) for x, term in zip(sums, terms)])
        return sums

    return accs.holding(fold(SCALARS, (0, CHUNKS, 1), accs.values, turn))


def over_k(
    accs: Accumulators,
    panels: Sequence[SharedPanel],
    operands: Sequence[TileRows],
    steps: tuple[Index, Index],
    step: Step = multiply_add,
) -> Accumulators:
    """Multiplies along K.

    `steps` are the first and their count. The next loads while one is used.
    """
    (left, right), (first, count) = panels, steps
    extents = DOWN * len(accs.own_rows), ACROSS * len(accs.own_columns)
    loaders = list(map(SharedPanel.loader, panels, operands, extents))

    def start(turn: Index) -> list[_Filler]:
        return [load((first + turn) * left.k_size, below(turn, count)) for load in loaders]

    def publish(fillers: Sequence[_Filler]) -> None:
        for fill in fillers:
            fill()
        barrier()

    def advance(turn: Index, sums: list[Scalar]) -> list[Scalar]:
        fillers = start(turn + 1)
        sums = multiplied(accs.holding(sums), left, right, step).values
        barrier()
        publish(fillers)
        return sums

    publish(start(0))
    return accs.holding(fold(SCALARS, (0, count, 1), accs.values, advance))


def store_each(
    accs: Accumulators,
    limits: tuple[Index, Index],
    store: Callable[[Index, Index, Sequence[Scalar]], None],
    parts: int = 1,
) -> None:
    """Stores the accumulators within `limits`. The rows take turns in one copy of the epilogue."""
    (first_row, first_column), width = own_corner(), len(accs.own_columns)
    each = width // parts

    def turn(further: Index, sums: list[Scalar]) -> list[Scalar]:
        for _ in if_below(row := first_row + further, limits[0]):
            for i in range(each):
                for _ in if_below(column := first_column + i * ACROSS, limits[1]):
                    store(row, column, sums[i:width:each])
        return sums[width:] + sums[:width]

    fold(SCALARS, (0, DOWN * len(accs.own_rows), DOWN), accs.values, turn)


class RegisterBlocks(Mma):
    products_per_cycle, most_accumulators = 64, 32

    def __init__(self, dtype: DType, step: Step = multiply_add) -> None:
        super().__init__(dtype, dtype)
        self._step = step

    def compute(self, kernel: Kernel, tile: BlockTile) -> None:
        extents = tile.tiling.rows, tile.tiling.columns
        panels = [SharedPanel(kernel, self.total, rows) for rows in extents]
        operands, steps = (tile.left, tile.right), (tile.first_step, tile.steps)
        accs = over_k(zeros(*extents, self.total), panels, operands, steps, self._step)
        store_each(accs, (tile.rows, tile.columns), partial(tile.store, kernel), tile.parts)
