"""Metal's `simdgroup_matrix`: 32 threads multiply two fragments of 8 × 8 in f32.

A thread holds two neighbours in one row of each fragment, at the place where MLX has them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torchkiln.common.dtypes import F32
from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar, combine, number
from torchkiln.ir.builder import value_of
from torchkiln.ir.index import Index
from torchkiln.lowering.gpu.mma import Accumulators
from torchkiln.lowering.gpu.simt import RegisterBlocks, SharedPanel
from torchkiln.lowering.gpu.softmax import OverRows
from torchkiln.lowering.gpu.team import shuffled
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, ThreadVectors, join, split
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.vectors import wrap

_SIDE, _SIMDGROUPS = 8, 4
_PAIRS = ThreadVectors(2)


def _multiply_add(left: Scalar, right: Scalar, total: Scalar) -> Scalar:
    """Builds a `mix`, which no other kernel has. `targets/compat/metal.py` makes it the product."""
    return wrap(
        value_of("spirv.GL.FMix", _PAIRS.values([left, right, total]), _PAIRS.type(F32)), F32
    )


def _place_in_fragment() -> tuple[Index, Index]:
    lane = thread_number() % WARP
    return lane // 16 * 4 + lane // 2 % 4, lane // 8 % 2 * 4 + lane % 2 * 2


class Simdgroups(RegisterBlocks):
    """Four SIMD groups, of which so many lie `across`, take the fragments of a tile in turn."""

    products_per_cycle = 128

    def __init__(self, across: int = 2) -> None:
        super().__init__(F32)
        self._across = across

    def with_whole_rows(self) -> Simdgroups:
        return Simdgroups(across=1)

    def over_rows(self, kernel: Kernel, subgroup: int) -> OverRows:
        def combined(kind: str, values: Sequence[Scalar]) -> list[Scalar]:
            for distance in (1, 8):
                values = [
                    combine(kind, x, shuffled(x, "xor", distance, WARP))
                    for x in SCALARS.evaluate(values)
                ]
            return SCALARS.evaluate(values)

        return combined

    def corner(self) -> tuple[Index, Index]:
        group, (row, column) = thread_number() // WARP, _place_in_fragment()
        return group // self._across * _SIDE + row, group % self._across * _SIDE + column

    def zeros(self, rows: int, columns: int) -> Accumulators:
        own_rows = range(0, rows, _SIDE * _SIMDGROUPS // self._across)
        own_columns = [x + i for x in range(0, columns, _SIDE * self._across) for i in (0, 1)]
        places = itertools.product(own_rows, own_columns)
        return Accumulators(dict.fromkeys(places, number(0, F32)), SCALARS)

    def multiplied(self, accs: Accumulators, left: SharedPanel, right: SharedPanel) -> Accumulators:
        """Product j takes element j of each of the eight chunks, so that loads are whole chunks."""
        (first_row, first_column), (down, across) = self.corner(), _place_in_fragment()

        def pairs(panel: SharedPanel, places: Sequence[tuple[Index, Index]]) -> list[Scalar]:
            return [join(pair) for pair in zip(*(panel.elements(*place) for place in places))]

        lefts = {
            x: pairs(left, [(first_row + x, across + i) for i in (0, 1)]) for x in accs.own_rows
        }
        sums = accs.holding(accs.values)
        for column in accs.own_columns[::2]:
            rights = pairs(right, [(first_column + (column + i), down) for i in (0, 1)])
            for row, own in lefts.items():
                total = join([accs.at[row, column], accs.at[row, column + 1]])
                for factors in zip(own, rights):
                    total = _multiply_add(*factors, total)
                sums.at[row, column], sums.at[row, column + 1] = split(total, 2)
        return sums
