"""The context in which a kernel's body is built: its buffers, sizes and scratch."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import memref

from torchkiln.analysis.layout import Groups, Layout
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import DType
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import Index, RuntimeIndex, materialize
from torchkiln.ir.sizes import Size
from torchkiln.lowering.kernels.memory import Addressing, Buffer, Memory
from torchkiln.lowering.kernels.vectors import Vectors, held_as, integer

WORKGROUP_LOCAL = "#iree_codegen.workgroup_local"

Run = tuple[Index, Index]  # The first and the end.


@dataclass(frozen=True)
class Operand:
    """One of a kernel's buffers, seen through a layout."""

    binding: int  # Results count from the end: -1 is the first.
    dtype: DType
    layout: Layout

    def grouped(self, groups: Groups) -> Operand:
        return Operand(self.binding, self.dtype, self.layout.grouped(groups))


class Kernel:
    def __init__(
        self, vectors: Vectors, symbols: dict[str, Index], entry: ir.Block, aligned: bool
    ) -> None:
        self.vectors, self._symbols, self._entry, self._aligned = vectors, symbols, entry, aligned
        self.memories: dict[int, Memory] = {}
        self.place: list[Index] = []  # This workgroup's position in the grid.
        self.run: Run = (0, 1)  # Its pieces of that place.

    def size(self, size: Size) -> Index:
        return materialize(size, self._symbols.__getitem__)

    def size_as_number(self, size: Size) -> Scalar:
        return integer(self.size(size))

    def addressing(self, layout: Layout) -> Addressing:
        return Addressing(layout, self.size, self.vectors, self._aligned)

    def __getitem__(self, operand: Operand) -> Buffer:
        return Buffer(self.memories[operand.binding], self.addressing(operand.layout))

    def scratch(
        self, dtype: DType, count: int, space: str = WORKGROUP_LOCAL, lanes: int = 1
    ) -> Memory:
        """Allocates memory of this workgroup's own, since worker stacks are too small to hold it.

        With `lanes`, each of its elements is a vector.
        """
        count += -count % (CACHE_LINE // dtype.bytes)
        element = held_as(dtype) if lanes == 1 else f"vector<{lanes}x{held_as(dtype)}>"
        type = parse_type(f"memref<{count}x{element}, {space}>")
        with ir.InsertionPoint.at_block_begin(self._entry):
            return Memory(memref.alloc(type, [], [], alignment=CACHE_LINE), dtype, self.vectors)


def _of_grid(name: str, axis: int = 0) -> RuntimeIndex:
    index = parse_type("index")
    return RuntimeIndex(value_of(name, [], index, dimension=ir.IntegerAttr.get(index, axis)))


def workgroup_number(axis: int = 0) -> RuntimeIndex:
    return _of_grid("hal.interface.workgroup.id", axis)


def workgroup_count() -> RuntimeIndex:
    return _of_grid("hal.interface.workgroup.count")
