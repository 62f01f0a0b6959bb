"""Filling panels from global memory. Eight neighbouring threads take the chunks of one row."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir

from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.instructions import Shared
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.cuda.vectors import CudaVectors
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES, Chunk, GlobalMatrix
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import (
    SCALARS,
    WIDEST,
)
from torchkiln.lowering.kernels.control import either
from torchkiln.lowering.kernels.vectors import ALWAYS


class Loader:
    """Copies the rows `row_of(0)` to `row_of(count - 1)` of a source into panels of `dtype`."""

    def __init__(
        self,
        source: GlobalMatrix,
        row_of: Callable[[Index], Index],
        count: int,
        threads: int,
        dtype: DType,
    ) -> None:
        self._source, self._dtype = source, dtype
        self._lanes, self.k_size = WIDEST // dtype.bytes, ROW_BYTES // dtype.bytes
        thread = thread_number()
        self._first, self._chunk = thread // CHUNKS, thread % CHUNKS
        self._rows = {
            further: source.row(row_of(self._first + further))
            for further in range(0, count, threads // CHUNKS)
        }

    def start(self, panel: SwizzledPanel, k: Index, wanted: Scalar = ALWAYS) -> Callable[[], None]:
        """Starts filling a panel.

        Call what this returns before the barrier that publishes the panel.
        """
        places = [panel.chunk(self._first, self._chunk, further) for further in self._rows]
        chunks = [row(k + self._chunk * self._lanes).only_if(wanted) for row in self._rows.values()]
        if self._source.memory.dtype is not self._dtype or chunks[0].elements:
            return self._through_registers(places, chunks)
        for place, chunk in zip(places, chunks):
            self._copy(place, chunk)
        return lambda: None

    def _copy(self, place: Shared, chunk: Chunk) -> None:
        memory, fill = self._source.memory, number(self._source.fill, self._dtype)
        origin = instructions.global_address(memory) + chunk.offset * self._dtype.bytes

        def copy() -> list[ir.Value]:
            instructions.start_copy(place, origin, chunk.present)
            return []

        def pad() -> list[ir.Value]:
            place.store(fill, self._lanes)
            return []

        if self._source.fill:
            either(SCALARS.number(chunk.present), copy, pad)
        else:
            copy()

    def _through_registers(self, places: list[Shared], chunks: list[Chunk]) -> Callable[[], None]:
        vectors = CudaVectors(self._lanes)
        loaded = [self._source.fetch(chunk, self._lanes) for chunk in chunks]

        def finish() -> None:
            for place, value in zip(places, loaded):
                place.store(vectors.converted(value, self._dtype), self._lanes)

        return finish
