"""The block tile for a GPU without matrix units: each thread multiplies a block in registers.

A block is 16 × 8 threads. A thread has every 16th row and every 8th column of the tile, and reads
both panels a chunk of K at a time. Metal's and Vulkan's matrix units share the panels and the loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.index import Index
from torchkiln.lowering.gpu.mma import Accumulators, BlockTile, Mma, Step, multiply_add
from torchkiln.lowering.gpu.operands import CHUNKS, TileRows, below
from torchkiln.lowering.gpu.softmax import OverRows
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import SHARED, barrier, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, ThreadVectors, split
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.kernel import Kernel

DOWN, ACROSS = 16, CHUNKS
_PITCH = CHUNKS + 1  # In chunks, so that the same chunk of eight rows covers every bank.

_Filler = Callable[[], None]


def loaded_corner() -> tuple[Index, Index]:
    """Returns the first row of a panel that this thread loads, and its chunk."""
    return thread_number() // ACROSS, thread_number() % ACROSS


class SharedPanel:
    def __init__(
        self, kernel: Kernel, dtype: DType, rows: int, lanes: int = 0, pitch: int = _PITCH
    ) -> None:
        self.lanes, self._dtype, self.pitch = lanes or WIDEST // dtype.bytes, dtype, pitch
        self.k_size, self._vectors = CHUNKS * self.lanes, ThreadVectors(self.lanes)
        self.memory = kernel.scratch(dtype, rows * pitch, SHARED, self.lanes)

    def elements(self, row: Index, chunk: Index) -> list[Scalar]:
        return split(self.memory.element(row * self.pitch + chunk), self.lanes)

    def put(self, row: Index, chunk: Index, value: Scalar) -> None:
        vector = self._vectors.splat(value.to(self._dtype))
        self.memory.store_element(row * self.pitch + chunk, vector)

    def loader(self, rows: TileRows, count: int) -> Callable[[Index, Scalar], _Filler]:
        """Returns a function that starts loading the step at a position along K into registers."""
        first, own = loaded_corner()
        chunks = [rows.source.row(rows.row_of(first + x)) for x in range(0, count, DOWN)]

        def start(k: Index, wanted: Scalar) -> _Filler:
            found = (row(k + own * self.lanes).only_if(wanted) for row in chunks)
            loaded = [rows.source.fetch(chunk, self.lanes) for chunk in found]

            def fill() -> None:
                for i, value in enumerate(loaded):
                    self.put(first + i * DOWN, own, value)

            return fill

        return start


class RegisterBlocks(Mma):
    products_per_cycle, most_accumulators = 64, 32

    def __init__(self, dtype: DType, step: Step = multiply_add) -> None:
        super().__init__(dtype, dtype)
        self._step = step

    def with_whole_rows(self) -> RegisterBlocks:
        """Returns the MMA for attention, where `over_rows` must reach all of a row's threads."""
        return self

    def over_rows(self, kernel: Kernel, subgroup: int) -> OverRows:
        return partial(Team(ACROSS, 1, DOWN * ACROSS, subgroup).combined, kernel, thread_number())

    def corner(self) -> tuple[Index, Index]:
        """Returns the row and column of this thread's first accumulator."""
        return loaded_corner()

    def zeros(self, rows: int, columns: int) -> Accumulators:
        places = itertools.product(range(0, rows, DOWN), range(0, columns, ACROSS))
        return Accumulators(dict.fromkeys(places, number(0, self.total)), SCALARS)

    def multiplied(self, accs: Accumulators, left: SharedPanel, right: SharedPanel) -> Accumulators:
        """Adds `left @ rightᵀ`."""
        first_row, first_column = self.corner()

        def turn(chunk: Index, sums: list[Scalar]) -> list[Scalar]:
            lefts = {row: left.elements(first_row + row, chunk) for row in accs.own_rows}
            rights = {at: right.elements(first_column + at, chunk) for at in accs.own_columns}
            for i in range(left.lanes):
                terms = ((lefts[row][i], rights[column][i]) for row, column in accs.at)
                sums = SCALARS.evaluate([self._step(x, *term) for x, term in zip(sums, terms)])
            return sums

        return accs.holding(fold(SCALARS, (0, CHUNKS, 1), accs.values, turn))

    def over_k(
        self,
        extents: tuple[int, int],
        panels: Sequence[SharedPanel],
        operands: Sequence[TileRows],
        steps: tuple[Index, Index],
    ) -> Accumulators:
        """Multiplies a tile of these `extents` along K.

        `steps` are the first and their count. The next loads while one is used.
        """
        (left, right), (first, count), accs = panels, steps, self.zeros(*extents)
        loaders = list(map(SharedPanel.loader, panels, operands, extents))

        def start(turn: Index) -> list[_Filler]:
            return [load((first + turn) * left.k_size, below(turn, count)) for load in loaders]

        def publish(fillers: Sequence[_Filler]) -> None:
            for fill in fillers:
                fill()
            barrier()

        def advance(turn: Index, sums: list[Scalar]) -> list[Scalar]:
            fillers = start(turn + 1)
            sums = self.multiplied(accs.holding(sums), left, right).values
            barrier()
            publish(fillers)
            return sums

        publish(start(0))
        return accs.holding(fold(SCALARS, (0, count, 1), accs.values, advance))

    def store_each(
        self,
        accs: Accumulators,
        limits: tuple[Index, Index],
        store: Callable[[Index, Index, Sequence[Scalar]], None],
        parts: int = 1,
    ) -> None:
        """Stores the accumulators within `limits`. Rows take turns in one copy of the epilogue."""
        (first_row, first_column), rows, width = self.corner(), accs.own_rows, len(accs.own_columns)
        each = width // parts

        def turn(further: Index, sums: list[Scalar]) -> list[Scalar]:
            for _ in if_below(row := first_row + further, limits[0]):
                for i, at in enumerate(accs.own_columns[:each]):
                    for _ in if_below(column := first_column + at, limits[1]):
                        store(row, column, sums[i:width:each])
            return sums[width:] + sums[:width]

        fold(SCALARS, (0, rows[-1] + 1, rows[1] if rows[1:] else 1), accs.values, turn)

    def compute(self, kernel: Kernel, tile: BlockTile) -> None:
        extents = tile.tiling.rows, tile.tiling.columns
        panels = [SharedPanel(kernel, self.total, rows) for rows in extents]
        accs = self.over_k(extents, panels, (tile.left, tile.right), (tile.first_step, tile.steps))
        self.store_each(accs, (tile.rows, tile.columns), partial(tile.store, kernel), tile.parts)
