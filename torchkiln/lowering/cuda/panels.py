"""Panels: rows of 128 bytes in shared memory, each as eight chunks of 16.

Chunk c of row r lies in place c xor (r mod 8). So the eight chunks of a row, and the same chunk of
eight rows, each cover every bank once.
"""

from __future__ import annotations

from dataclasses import dataclass

from torchkiln.common.dtypes import I8
from torchkiln.ir.index import Index, xor
from torchkiln.lowering.cuda.instructions import Shared
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES
from torchkiln.lowering.gpu.threads import SHARED
from torchkiln.lowering.gpu.vectors import WIDEST
from torchkiln.lowering.kernels.kernel import Kernel


@dataclass(frozen=True)
class Panel:
    start: Shared

    @staticmethod
    def allocate(kernel: Kernel, bytes: int, alignment: int) -> Panel:
        if alignment <= WIDEST:
            return Panel(Shared(kernel.scratch(I8, bytes, SHARED)))
        # IREE promises no more than that of the start of shared memory.
        start = Shared(kernel.scratch(I8, bytes + alignment, SHARED))
        return Panel(start + (alignment - start.address % alignment) % alignment)

    def below(self, rows: Index) -> Panel:
        """`rows` is a multiple of 8."""
        return Panel(self.start + rows * ROW_BYTES)

    def chunk(self, row: Index, chunk: Index, further: int = 0) -> Shared:
        """In row `row + further`. Apart, most of `further` becomes part of the instruction."""
        row += further % CHUNKS
        place = self.start + (row * ROW_BYTES + xor(chunk, row % CHUNKS) * WIDEST)
        return place + (further - further % CHUNKS) * ROW_BYTES
