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
class SwizzledPanel:
    start: Shared

    @staticmethod
    def allocate(kernel: Kernel, bytes: int, alignment: int) -> SwizzledPanel:
        if alignment <= WIDEST:
            return SwizzledPanel(Shared(kernel.scratch(I8, bytes, SHARED)))
        # IREE promises no more than that of the start of shared memory.
        start = Shared(kernel.scratch(I8, bytes + alignment, SHARED))
        return SwizzledPanel(start + (alignment - start.address % alignment) % alignment)

    def below(self, rows: Index) -> SwizzledPanel:
        """Returns the panel that starts `rows` further down, which must be a multiple of 8."""
        return SwizzledPanel(self.start + rows * ROW_BYTES)

    def chunk(self, row: Index, chunk: Index, further: int = 0) -> Shared:
        """Returns the address of a chunk in row `row + further`.

        `further` is given apart, so that most of it becomes an immediate offset.
        """
        row += further % CHUNKS
        place = self.start + (row * ROW_BYTES + xor(chunk, row % CHUNKS) * WIDEST)
        return place + (further - further % CHUNKS) * ROW_BYTES
