"""MMA: a warp's part of the product of two panels, on tensor cores or in plain arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torch_mlir import ir

from torchkiln.common.dtypes import F32, DType
from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import QUAD, WarpAccumulators
from torchkiln.lowering.cuda.main_loop import WarpMma
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.gpu.mma import Step, multiply_add
from torchkiln.lowering.gpu.operands import CHUNKS
from torchkiln.lowering.gpu.team import shuffled
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, split
from torchkiln.lowering.kernels.control import fold

_F32_PER_CHUNK = WIDEST // F32.bytes


class TensorCores(WarpMma):
    most_accumulators = 128

    def __init__(self, left: DType, right: DType) -> None:
        super().__init__(left, right)
        self.products_per_cycle = 2048 // left.bytes

    def multiply(
        self,
        accs: WarpAccumulators,
        left: SwizzledPanel,
        right: SwizzledPanel,
        chunks: int = CHUNKS,
    ) -> WarpAccumulators:
        lane, sums = thread_number() % WARP, accs.holding(accs.values)
        for chunk in range(0, chunks, 2):
            lefts = {
                row: self._fragments(left.chunk(lane % 16, lane // 16 + chunk, row))
                for row in range(0, accs.rows, 16)
            }
            for column in range(0, accs.columns, 16):
                own = right.chunk(lane % 8 + lane // 16 * 8, lane // 8 % 2 + chunk, column)
                self._add(sums, lefts, self._fragments(own), column)
        return sums

    def weigh(
        self, accs: WarpAccumulators, weights: WarpAccumulators, values: Sequence[SwizzledPanel]
    ) -> WarpAccumulators:
        lane, sums = thread_number() % WARP, accs.holding(accs.values)
        for key in range(0, weights.columns, 16):
            lefts = {row: self._as_left(weights, row, key) for row in range(0, accs.rows, 16)}
            for column in range(0, accs.columns, 16):
                panel, chunk = divmod(column * self.right.bytes // WIDEST, CHUNKS)
                own = values[panel].chunk(lane % 16, lane // 16 + chunk, key)
                self._add(sums, lefts, instructions.load_matrices(own, transposed=True), column)
        return sums

    def _fragments(self, row: instructions.Shared) -> list[ir.Value]:
        return instructions.load_matrices(row)

    def _as_left(self, accs: WarpAccumulators, row: int, column: int) -> list[ir.Value]:
        """Packs 16 × 16 accumulators into the words of a left operand."""
        return [
            instructions.packed(accs.at[r, c], accs.at[r, c + 1], self.left)
            for c in (column, column + 8)
            for r in (row, row + 8)
        ]

    def _add(
        self, sums: WarpAccumulators, lefts: dict[int, list], rights: list, column: int
    ) -> None:
        """Multiplies into two neighbouring tiles. `rights` has two words for each."""
        for (row, words), tile in itertools.product(lefts.items(), (0, 1)):
            places = [(row + r, column + 8 * tile + c) for r in (0, 8) for c in (0, 1)]
            old, right = [sums.at[place] for place in places], rights[2 * tile : 2 * tile + 2]
            sums.at.update(zip(places, instructions.multiply_add(self.left, words, right, old)))


class Tf32Cores(TensorCores):
    """Multiplies f32 on tensor cores, with the operands rounded to 10 bits of mantissa."""

    def __init__(self) -> None:
        super().__init__(F32, F32)

    def _fragments(self, row: instructions.Shared) -> list[ir.Value]:
        return [instructions.as_tf32(word) for word in instructions.load_matrices(row)]

    def weigh(
        self, accs: WarpAccumulators, weights: WarpAccumulators, values: Sequence[SwizzledPanel]
    ) -> WarpAccumulators:
        """A thread has the weights of keys 2t and 2t + 1, which serve as its k = t and t + 4."""
        (feature, own_key), sums = WarpAccumulators.first(), accs.holding(accs.values)

        def rounded(value: Scalar) -> ir.Value:
            return instructions.as_tf32(SCALARS.number(value))

        def value_at(key: int, column: int) -> Scalar:
            panel, chunk = divmod(column // _F32_PER_CHUNK, CHUNKS)
            own = values[panel].chunk(own_key, feature // _F32_PER_CHUNK + chunk, key)
            return (own + feature % _F32_PER_CHUNK * F32.bytes).load(F32, 1)

        for key in range(0, weights.columns, 8):
            lefts = {
                row: [rounded(weights.at[row + r, key + i]) for i in (0, 1) for r in (0, 8)]
                for row in range(0, accs.rows, 16)
            }
            for column in range(0, accs.columns, 16):
                rights = [rounded(value_at(key + i, column + c)) for c in (0, 8) for i in (0, 1)]
                self._add(sums, lefts, rights, column)
        return sums


class PlainArithmetic(WarpMma):
    """Multiplies in f32, which tensor cores would round to 10 bits.

    `step` adds one term to a sum.
    """

    products_per_cycle, most_accumulators = 64, 64

    def __init__(self, step: Step = multiply_add) -> None:
        super().__init__(F32, F32)
        self._step = step

    def multiply(
        self,
        accs: WarpAccumulators,
        left: SwizzledPanel,
        right: SwizzledPanel,
        chunks: int = CHUNKS,
    ) -> WarpAccumulators:
        first_row, first_column = WarpAccumulators.first()

        def elements(panel: SwizzledPanel, row: Index, chunk: Index, further: int) -> list[Scalar]:
            vector = panel.chunk(row, chunk, further).load(F32, _F32_PER_CHUNK)
            return split(vector, _F32_PER_CHUNK)

        def turn(chunk: Index, sums: list[Scalar]) -> list[Scalar]:
            lefts = {row: elements(left, first_row, chunk, row) for row in accs.own_rows}
            rights = {at: elements(right, first_column, chunk, at) for at in accs.own_columns}
            for i in range(_F32_PER_CHUNK):
                terms = ((lefts[row][i], rights[column][i]) for row, column in accs.at)
                sums = accs.scalars.evaluate([self._step(x, *term) for x, term in zip(sums, terms)])
            return sums

        return accs.holding(fold(SCALARS, (0, chunks, 1), accs.values, turn))

    def weigh(
        self, accs: WarpAccumulators, weights: WarpAccumulators, values: Sequence[SwizzledPanel]
    ) -> WarpAccumulators:
        lane = thread_number() % WARP

        def pairs(holder: Index, key: int) -> Iterator[Scalar]:
            for column in range(0, accs.columns, 8):
                panel, chunk = divmod(column // _F32_PER_CHUNK, CHUNKS)
                own = values[panel].chunk(holder * 2, lane % QUAD // 2 + chunk, key)
                yield from split((own + lane % 2 * 8).load(F32, 2), 2)

        def turn(holder: Index, sums: list[Scalar]) -> list[Scalar]:
            """Adds the terms of the weights that one thread of each quad holds."""
            source = lane // QUAD * QUAD + holder
            for key in weights.own_columns:
                lefts = {
                    row: shuffled(weights.at[row, key], "idx", source, WARP)
                    for row in accs.own_rows
                }
                rights = dict(zip(accs.own_columns, pairs(holder, key)))
                terms = ((lefts[row], rights[column]) for row, column in accs.at)
                sums = accs.scalars.evaluate([self._step(x, *term) for x, term in zip(sums, terms)])
            return sums

        return accs.holding(fold(SCALARS, (0, QUAD, 1), accs.values, turn))
