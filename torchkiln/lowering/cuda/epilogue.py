"""The epilogue of a block tile.

Accumulators pass through shared memory, so that stores are wide.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torchkiln.common.dtypes import DType
from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, xor
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import join, split
from torchkiln.lowering.gpu.widths import at_width
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel

_PADDING = 8  # Elements after each row, so that the rows that a warp writes at once differ in bank.
_ACCUMULATOR_BYTES = 4
_CHUNK = 4  # Accumulators in one access.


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


@dataclass(frozen=True)
class WarpStaging:
    """A warp's own few rows of shared memory, for an epilogue that waits for no other warp."""

    ROWS, COLUMNS = 16, 32
    BYTES = ROWS * COLUMNS * _ACCUMULATOR_BYTES

    start: instructions.Shared

    def _place(self, row: Index, column: Index) -> instructions.Shared:
        # Under this swizzle, neither a warp's stores nor its loads at any width share a bank.
        chunk = xor(column // _CHUNK, xor(row % 2 * 5, row // 2 % 2 * 3))
        word = row * self.COLUMNS + chunk * _CHUNK + column % _CHUNK
        return self.start + word * _ACCUMULATOR_BYTES

    def _load(self, row: Index, column: Index, dtype: DType, lanes: int) -> Scalar:
        each = min(lanes, _CHUNK)
        pieces = (self._place(row, column + at).load(dtype, each) for at in range(0, lanes, each))
        return join([element for piece in pieces for element in split(piece, each)])

    def store(
        self,
        kernel: Kernel,
        accs: WarpAccumulators,
        sink: Sink,
        corner: Sequence[Index],
        limits: tuple[Index, Index],
        parts: int,
    ) -> None:
        """Stores the rows and columns within `limits`, a few columns of each part at a time."""
        (batch, top, left), dtype = corner, accs.values[0].dtype
        (own_row, own_column), each = WarpAccumulators.first(), self.COLUMNS // parts

        def finish(first: int, kernel: Kernel) -> None:
            lanes = kernel.vectors.lanes
            for flat in loop(thread_number() % WARP * lanes, self.ROWS * each, WARP * lanes):
                row, at = flat // each, flat % each
                for _ in if_below(row, limits[0]):
                    for _ in if_below(first + at, limits[1]):
                        sums = [self._load(row, i * each + at, dtype, lanes) for i in range(parts)]
                        sink.store(kernel, [batch, top + row, left + first + at], sums)

        for first in range(0, accs.columns // parts, each):
            for row, part, at in itertools.product(accs.own_rows, range(parts), range(0, each, 8)):
                column = part * accs.columns // parts + first + at
                pair = join([accs.at[row, column], accs.at[row, column + 1]])
                self._place(own_row + row, own_column + (part * each + at)).store(pair, 2)
            instructions.warp_barrier()
            at_width(kernel, sink.width, partial(finish, first))
            instructions.warp_barrier()
