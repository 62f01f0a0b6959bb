"""A warp's part of the product of two panels, on tensor cores or in plain arithmetic.

Either way the totals are held as `mma` holds them, in tiles of 16 × 8. With g = lane // 4 and
t = lane % 4, a thread has rows g and g + 8 of each tile, and columns 2t and 2t + 1.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torchkiln.common.dtypes import F32, DType
from torchkiln.common.gpus import WARP
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.panels import CHUNKS, Panel
from torchkiln.lowering.cuda.vectors import SCALARS, WIDEST, split
from torchkiln.lowering.gpu.team import shuffled
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import fold

QUAD = 4  # The threads that share a row.
_F32_PER_CHUNK = WIDEST // F32.bytes


@dataclass(frozen=True)
class Totals:
    """A thread's share of a warp's `rows` × `columns`, by distance from its first."""

    rows: int
    columns: int
    at: dict[tuple[int, int], Scalar]

    @staticmethod
    def zeros(rows: int, columns: int, dtype: DType) -> Totals:
        empty = Totals(rows, columns, {})
        places = itertools.product(empty.own_rows, empty.own_columns)
        return Totals(rows, columns, dict.fromkeys(places, number(0, dtype)))

    @staticmethod
    def first() -> tuple[Index, Index]:
        lane = thread_number() % WARP
        return lane // QUAD, lane % QUAD * 2

    @property
    def own_rows(self) -> range:
        return range(0, self.rows, 8)

    @property
    def own_columns(self) -> list[int]:
        return [tile + i for tile in range(0, self.columns, 8) for i in (0, 1)]

    @property
    def values(self) -> list[Scalar]:
        return list(self.at.values())

    def holding(self, values: Sequence[Scalar]) -> Totals:
        return Totals(self.rows, self.columns, dict(zip(self.at, values, strict=True)))

    def mapped(self, change: Callable[[int, int, Scalar], Scalar]) -> Totals:
        return self.holding(SCALARS.evaluate([change(*place, x) for place, x in self.at.items()]))


class Multiplier(ABC):
    def __init__(self, left: DType, right: DType) -> None:
        self.left, self.right = left, right  # Of the panels.
        self.total = accumulator_dtype(left)

    products_per_cycle: int  # On one multiprocessor.
    most_totals: int  # That a thread's registers hold, beside the operands.

    @abstractmethod
    def multiply(self, totals: Totals, left: Panel, right: Panel, chunks: int = CHUNKS) -> Totals:
        """Add `left @ rightᵀ`, over the first `chunks` of their depth."""

    @abstractmethod
    def weigh(self, totals: Totals, weights: Totals, values: Sequence[Panel]) -> Totals:
        """Add `weights @ values`. The panels lie side by side."""


class TensorCores(Multiplier):
    most_totals = 128

    def __init__(self, left: DType, right: DType) -> None:
        super().__init__(left, right)
        self.products_per_cycle = 2048 // left.bytes

    def multiply(self, totals: Totals, left: Panel, right: Panel, chunks: int = CHUNKS) -> Totals:
        lane, sums = thread_number() % WARP, totals.holding(totals.values)
        for chunk in range(0, chunks, 2):
            lefts = {
                row: instructions.load_matrices(left.chunk(lane % 16, lane // 16 + chunk, row))
                for row in range(0, totals.rows, 16)
            }
            for column in range(0, totals.columns, 16):
                own = right.chunk(lane % 8 + lane // 16 * 8, lane // 8 % 2 + chunk, column)
                self._add(sums, lefts, instructions.load_matrices(own), column)
        return sums

    def weigh(self, totals: Totals, weights: Totals, values: Sequence[Panel]) -> Totals:
        lane, sums = thread_number() % WARP, totals.holding(totals.values)
        for key in range(0, weights.columns, 16):
            lefts = {
                row: [
                    instructions.packed(weights.at[r, k], weights.at[r, k + 1], self.left)
                    for k in (key, key + 8)
                    for r in (row, row + 8)
                ]
                for row in range(0, totals.rows, 16)
            }
            for column in range(0, totals.columns, 16):
                panel, chunk = divmod(column * self.right.bytes // WIDEST, CHUNKS)
                own = values[panel].chunk(lane % 16, lane // 16 + chunk, key)
                self._add(sums, lefts, instructions.load_matrices(own, transposed=True), column)
        return sums

    def _add(self, sums: Totals, lefts: dict[int, list], rights: list, column: int) -> None:
        """`rights` has two words for each of two tiles."""
        for (row, words), tile in itertools.product(lefts.items(), (0, 1)):
            places = [(row + r, column + 8 * tile + c) for r in (0, 8) for c in (0, 1)]
            old, right = [sums.at[place] for place in places], rights[2 * tile : 2 * tile + 2]
            sums.at.update(zip(places, instructions.multiply_add(self.left, words, right, old)))


def _fused_multiply_add(total: Scalar, left: Scalar, right: Scalar) -> Scalar:
    return left.apply("fma", right, total)


class PlainArithmetic(Multiplier):
    """In f32, which tensor cores would round to 10 bits. `step` adds one term to a total."""

    products_per_cycle, most_totals = 64, 64

    def __init__(
        self, step: Callable[[Scalar, Scalar, Scalar], Scalar] = _fused_multiply_add
    ) -> None:
        super().__init__(F32, F32)
        self._step = step

    def multiply(self, totals: Totals, left: Panel, right: Panel, chunks: int = CHUNKS) -> Totals:
        first_row, first_column = Totals.first()

        def elements(panel: Panel, row: Index, chunk: Index, further: int) -> list[Scalar]:
            vector = panel.chunk(row, chunk, further).load(F32, _F32_PER_CHUNK)
            return split(vector, _F32_PER_CHUNK)

        def turn(chunk: Index, sums: list[Scalar]) -> list[Scalar]:
            lefts = {row: elements(left, first_row, chunk, row) for row in totals.own_rows}
            rights = {at: elements(right, first_column, chunk, at) for at in totals.own_columns}
            for i in range(_F32_PER_CHUNK):
                terms = ((lefts[row][i], rights[column][i]) for row, column in totals.at)
                sums = SCALARS.evaluate([self._step(x, *term) for x, term in zip(sums, terms)])
            return sums

        return totals.holding(fold(SCALARS, (0, chunks, 1), totals.values, turn))

    def weigh(self, totals: Totals, weights: Totals, values: Sequence[Panel]) -> Totals:
        lane = thread_number() % WARP

        def pairs(holder: Index, key: int) -> Iterator[Scalar]:
            for column in range(0, totals.columns, 8):
                panel, chunk = divmod(column // _F32_PER_CHUNK, CHUNKS)
                own = values[panel].chunk(holder * 2, lane % QUAD // 2 + chunk, key)
                yield from split((own + lane % 2 * 8).load(F32, 2), 2)

        def turn(holder: Index, sums: list[Scalar]) -> list[Scalar]:
            """The weights that one thread of each quad holds."""
            source = lane // QUAD * QUAD + holder
            for key in weights.own_columns:
                lefts = {
                    row: shuffled(weights.at[row, key], "idx", source, WARP)
                    for row in totals.own_rows
                }
                rights = dict(zip(totals.own_columns, pairs(holder, key)))
                terms = ((lefts[row], rights[column]) for row, column in totals.at)
                sums = SCALARS.evaluate([self._step(x, *term) for x, term in zip(sums, terms)])
            return sums

        return totals.holding(fold(SCALARS, (0, QUAD, 1), totals.values, turn))
