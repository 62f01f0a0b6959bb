"""Filling panels from global memory. Eight neighbouring threads take the chunks of one row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch_mlir import ir

from torchkiln.analysis.layout import locate
from torchkiln.common.dtypes import F32, I8, I32, U8, DType
from torchkiln.dialect import build
from torchkiln.dialect.scalar import Scalar, indices, lookup, number
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size, ceil_div, divide_exactly
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.instructions import Shared
from torchkiln.lowering.cuda.panels import CHUNKS, ROW_BYTES, Panel
from torchkiln.lowering.cuda.vectors import (
    SCALARS,
    WIDEST,
    ThreadVectors,
    load_aligned,
    vector_steps,
)
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import changed_if, either
from torchkiln.lowering.kernels.memory import Buffer, Memory
from torchkiln.lowering.kernels.vectors import ALWAYS, integer

_SECTOR = 32  # Bytes. Memory moves no less.


def in_whole_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """With its last axis as aligned runs of `chunk` elements. If need be, copied and padded."""
    depth = tensor.shape[-1]
    if array_of(tensor) is not None and isinstance(depth, int):
        padding = -depth % max(chunk, _SECTOR // tensor.dtype.bytes) if depth % chunk else 0
        widths = [(0, 0)] * (tensor.rank - 1) + [(0, padding)]
        return derive(("pad", padding), [tensor], lambda x: np.pad(x, widths) if padding else x)
    if divide_exactly(depth, chunk) is None:
        shape = build.replaced(tensor.shape, -1, ceil_div(depth, chunk) * chunk)
        return build.compute(shape, lookup(tensor, indices(shape)), "pack")
    steps = vector_steps(layout := locate(tensor)[1])
    fits = layout.axes[-1][-1].stride == 1 and all(size % chunk == 0 for size in steps)
    return tensor if fits else build.copy(tensor)


def converted(vectors: ThreadVectors, value: Scalar, dtype: DType) -> Scalar:
    if value.dtype is I8 and dtype.is_float:
        # As the low bits of 2²³ + 128. The instruction that converts runs at a quarter of the rate.
        biased = (value.reinterpreted(U8) ^ 128).to(I32) | 0x4B000000
        value = biased.bitcast(F32) - (2.0**23 + 128)
    return vectors.now(value.to(dtype))


class Chunk(NamedTuple):
    offset: Index
    present: Scalar


Row = Callable[[Index], Chunk]  # By depth.


@dataclass(frozen=True)
class Source:
    """A matrix whose rows lie along the depth of a product. What is not present reads as `fill`."""

    memory: Memory
    row: Callable[[Index], Row]
    fill: int = 0


def below(index: Index, limit: Index) -> Scalar:
    return SCALARS.now(integer(index) < integer(limit))


def matrix(buffer: Buffer, batch: Index, rows: Index, depth: Size) -> Source:
    """Of `buffer[batch, rows, depth]`."""

    def row(index: Index) -> Row:
        start, exists = buffer.at.offset([batch, index, 0]), below(index, rows)
        return lambda at: Chunk(
            start + buffer.at.along(2, at), exists & below(at, buffer.at.size(depth))
        )

    return Source(buffer.memory, row)


class Loader:
    """Copies the rows `row_of(0)` to `row_of(count - 1)` of a source into panels of `dtype`."""

    def __init__(
        self,
        source: Source,
        row_of: Callable[[Index], Index],
        count: int,
        threads: int,
        dtype: DType,
    ) -> None:
        self._source, self._dtype = source, dtype
        self._lanes, self.depth = WIDEST // dtype.bytes, ROW_BYTES // dtype.bytes
        thread = thread_number()
        self._first, self._chunk = thread // CHUNKS, thread % CHUNKS
        self._rows = {
            further: source.row(row_of(self._first + further))
            for further in range(0, count, threads // CHUNKS)
        }

    def start(self, panel: Panel, depth: Index, wanted: Scalar = ALWAYS) -> Callable[[], None]:
        """Start on a panel. Call what this returns before the barrier that publishes it."""
        places = [panel.chunk(self._first, self._chunk, further) for further in self._rows]
        chunks = [row(depth + self._chunk * self._lanes) for row in self._rows.values()]
        chunks = [Chunk(offset, SCALARS.now(present & wanted)) for offset, present in chunks]
        if self._source.memory.dtype is not self._dtype:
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
        vectors, memory = ThreadVectors(self._lanes), self._source.memory
        fill = [number(self._source.fill, memory.dtype)]

        def fetch(chunk: Chunk) -> Scalar:
            return changed_if(
                vectors,
                chunk.present,
                fill,
                lambda: [load_aligned(memory, chunk.offset, self._lanes)],
            )[0]

        loaded = [fetch(chunk) for chunk in chunks]

        def finish() -> None:
            for place, value in zip(places, loaded):
                place.store(converted(vectors, value, self._dtype), self._lanes)

        return finish
