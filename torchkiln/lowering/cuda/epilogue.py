"""The epilogue of a block tile.

Accumulators pass through shared memory, so that stores are wide.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import join
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel

_PADDING = 8  # Elements after each row, so that the rows that a warp writes at once differ in bank.
_ACCUMULATOR_BYTES = 4


@dataclass(frozen=True)
class SharedAccumulators:
    """A block's accumulators in shared memory, over what the panels held."""

    start: instructions.Shared
    rows: int
    columns: int
    dtype: DType

    @staticmethod
    def bytes(rows: int, columns: int) -> int:
        return rows * (columns + _PADDING) * _ACCUMULATOR_BYTES

    def _offset(self, row: Index, column: Index) -> Index:
        return (row * (self.columns + _PADDING) + column) * _ACCUMULATOR_BYTES

    def save(self, accs: WarpAccumulators, warp_row: Index, warp_column: Index) -> None:
        instructions.wait_for_copies()
        instructions.barrier()
        first_row, first_column = WarpAccumulators.first()
        first = self.start + self._offset(warp_row + first_row, warp_column + first_column)
        for row in accs.own_rows:
            for column in accs.own_columns[::2]:
                pair = join([accs.at[row, column], accs.at[row, column + 1]])
                (first + self._offset(row, column)).store(pair, 2)
        instructions.barrier()

    def each_vector(
        self, kernel: Kernel, threads: int, rows: Index, columns: Index, parts: int = 1
    ) -> Iterator[tuple[Index, Index, list[Scalar]]]:
        """Loops over the first `rows` and `columns` of each part."""
        lanes, each = kernel.vectors.lanes, self.columns // parts
        for flat in loop(thread_number() * lanes, self.rows * each, threads * lanes):
            row, column = flat // each, flat % each
            for _ in if_below(row, rows):
                for _ in if_below(column, columns):
                    places = (
                        self.start + self._offset(row, column + part * each)
                        for part in range(parts)
                    )
                    yield row, column, [x.load(self.dtype, lanes) for x in places]
