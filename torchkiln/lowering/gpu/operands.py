"""The operands of a product, as rows that are read in chunks of 16 bytes along K."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchkiln.analysis.layout import locate
from torchkiln.dialect import build
from torchkiln.dialect.scalar import Scalar, indices, lookup, number
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size, ceil_div, divide_exactly
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.vectors import (
    SCALARS,
    WIDEST,
    ThreadVectors,
    join,
    load_aligned,
    vector_steps,
)
from torchkiln.lowering.kernels.control import changed_if
from torchkiln.lowering.kernels.memory import Buffer, Memory
from torchkiln.lowering.kernels.vectors import integer

CHUNKS = 8  # Of each row, in one step through K.
ROW_BYTES = CHUNKS * WIDEST
_SECTOR = 32  # Bytes. Memory moves no less.


def in_whole_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """Returns the tensor with its last axis in aligned runs of `chunk` elements, padded if need
    be.
    """
    k_size = tensor.shape[-1]
    if array_of(tensor) is not None and isinstance(k_size, int):
        padding = -k_size % max(chunk, _SECTOR // tensor.dtype.bytes) if k_size % chunk else 0
        widths = [(0, 0)] * (tensor.rank - 1) + [(0, padding)]
        return derive(("pad", padding), [tensor], lambda x: np.pad(x, widths) if padding else x)
    if divide_exactly(k_size, chunk) is None:
        shape = build.replaced(tensor.shape, -1, ceil_div(k_size, chunk) * chunk)
        return build.compute(shape, lookup(tensor, indices(shape)), "pack")
    steps = vector_steps(layout := locate(tensor)[1])
    fits = layout.axes[-1][-1].stride == 1 and all(size % chunk == 0 for size in steps)
    return tensor if fits else build.copy(tensor)


class Chunk(NamedTuple):
    offset: Index
    present: Scalar
    elements: tuple["Chunk", ...] = ()  # Each by itself, if they are not neighbours in memory.

    def only_if(self, wanted: Scalar) -> "Chunk":
        elements = tuple(x.only_if(wanted) for x in self.elements)
        return Chunk(self.offset, SCALARS.now(self.present & wanted), elements)


Row = Callable[[Index], Chunk]  # By depth.


@dataclass(frozen=True)
class GlobalMatrix:
    """A matrix whose rows lie along the depth of a product. What is not present reads as `fill`."""

    memory: Memory
    row: Callable[[Index], Row]
    fill: int = 0

    def fetch(self, chunk: Chunk, lanes: int) -> Scalar:
        if chunk.elements:
            return join([self.fetch(element, 1) for element in chunk.elements])
        return changed_if(
            ThreadVectors(lanes),
            chunk.present,
            [number(self.fill, self.memory.dtype)],
            lambda: [load_aligned(self.memory, chunk.offset, lanes)],
        )[0]


class TileRows(NamedTuple):
    """The rows of a matrix that one block takes."""

    source: GlobalMatrix
    row_of: Callable[[Index], Index]  # From a row of the block's.


def below(index: Index, limit: Index) -> Scalar:
    return SCALARS.now(integer(index) < integer(limit))


def matrix(buffer: Buffer, batch: Index, rows: Index, k_size: Size) -> GlobalMatrix:
    """Returns one batch of `buffer[batch, rows, K]` as a matrix."""

    def row(index: Index) -> Row:
        start, exists = buffer.at.offset([batch, index, 0]), below(index, rows)
        return lambda at: Chunk(
            start + buffer.at.along(2, at), exists & below(at, buffer.at.size(k_size))
        )

    return GlobalMatrix(buffer.memory, row)
