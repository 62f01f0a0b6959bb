"""A thread's vectors: neighbouring elements that it loads or stores in one wide access."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, cast

from torch_mlir import ir
from torch_mlir.dialects import vector

from torchkiln.analysis.layout import Layout
from torchkiln.common.dtypes import I32, I64, DType
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, index_value, is_equal
from torchkiln.ir.sizes import Size, divide_exactly
from torchkiln.lowering import maths
from torchkiln.lowering.kernels.memory import Buffer, Memory, Position, stored_as
from torchkiln.lowering.kernels.vectors import Mask, Vectors, is_uniform, wrap

WIDEST = 16  # Bytes in one access.


class ThreadVectors(Vectors):
    """Evaluates formulas on a thread's vectors, which with one lane are plain numbers.

    `assumed` are dynamic sizes that the code has found to be whole numbers of vectors.
    """

    _FUNCTIONS = maths.FOR_GPU
    GATHERS_BY_LANE = False
    STORES_WHOLE = False  # For SPIR-V, IREE would cast a pointer, which is not valid there.

    def __init__(self, lanes: int, assumed: Sequence[Size] = ()) -> None:
        super().__init__(lanes)
        self._assumed = assumed

    def with_lanes(self, lanes: int, assumed: Sequence[Size] = ()) -> Self:
        return type(self)(lanes, assumed)

    def value(self, formula: Scalar) -> ir.Value:
        return self.number(formula) if self.lanes == 1 else super().value(formula)

    def divides(self, size: Size) -> bool:
        return any(divide_exactly(size, x) is not None for x in (self.lanes, *self._assumed))

    def _build(self, node: Scalar, operands: list[Scalar]) -> Scalar:
        # The SPIR-V that Metal takes cannot choose between two vectors by one condition. IREE may
        # fold the test of an index's bounds into one.
        if (
            node.op != "arith.select"
            or not (is_uniform(operands[0]) or node.dtype is I64)
            or all(map(is_uniform, operands))
        ):
            return super()._build(node, operands)
        lanes = zip(*(split(x, self.lanes) for x in operands))
        return join([self._build(node, list(own)) for own in lanes])

    def converted(self, value: Scalar, dtype: DType) -> Scalar:
        return self.now(value.to(dtype))

    def load_bytes(self, memory: Memory, offset: Index) -> list[Scalar]:
        """Loads 16 bytes, in the four pieces that `dot_of_bytes` takes."""
        return [load_aligned(memory, offset + at, 4) for at in range(0, WIDEST, 4)]

    def dot_of_bytes(self, piece: Scalar, word: Scalar, total: Scalar) -> Scalar:
        """Adds the products of four signed bytes with those of a word, which are below 128."""
        for i, byte in enumerate(split(piece, 4)):
            total += byte.to(I32) * ((word >> 8 * i) & 0xFF)
        return total


SCALARS = ThreadVectors(1)


def split(value: Scalar, lanes: int) -> list[Scalar]:
    if is_uniform(value):
        return [value] * lanes
    return [wrap(vector.extract(value.detail.value, [], [i]), value.dtype) for i in range(lanes)]


def join(elements: Sequence[Scalar]) -> Scalar:
    if len(elements) == 1:
        return elements[0]
    dtype = elements[0].dtype
    type = ThreadVectors(len(elements)).type(dtype)
    return wrap(vector.from_elements(type, SCALARS.values(elements)), dtype)


def _alignment(dtype: DType, lanes: int) -> int:
    return min(dtype.bytes * lanes, WIDEST)


def load_aligned(memory: Memory, offset: Index, lanes: int) -> Scalar:
    if lanes == 1:
        return memory.element(offset)
    vectors, held = ThreadVectors(lanes), stored_as(memory.dtype)
    place, alignment = [index_value(offset)], _alignment(held, lanes)
    value = vector.load(vectors.type(held), memory.memref, place, alignment=alignment)
    return vectors.now(wrap(value, held).to(memory.dtype))


def store_aligned(memory: Memory, offset: Index, value: Scalar, lanes: int) -> None:
    if lanes == 1 or not cast(ThreadVectors, memory.vectors).STORES_WHOLE:
        for lane, element in enumerate(split(ThreadVectors(lanes).now(value), lanes)):
            memory.store_element(offset + lane, element)
        return
    held = stored_as(memory.dtype)
    stored = ThreadVectors(lanes).value(value.to(memory.dtype).to(held))
    vector.store(stored, memory.memref, [index_value(offset)], alignment=_alignment(held, lanes))


def vector_steps(layout: Layout, axis: int = -1) -> list[Size]:
    """Returns the sizes that must be whole numbers of vectors, for a vector along `axis` to be
    one access.
    """
    if not (runs := layout.axes[axis]) or runs[-1].stride not in (0, 1):
        return []
    if runs[-1].stride == 0:
        return [runs[-1].size]
    strides = [run.stride for other in layout.axes for run in other]
    strides.remove(1)
    return [runs[-1].size, layout.offset, *strides]


@dataclass(frozen=True)
class ThreadBuffer(Buffer):
    """A buffer whose vectors start at multiples of their width, and are never masked."""

    def _is_wide(self, axis: int) -> bool:
        steps = vector_steps(self.at.layout, axis)
        return self.at.step(axis) == 1 and all(map(self.at.vectors.divides, steps))

    def _each_lane(self, position: Position, axis: int) -> list[Index]:
        start = list(position)
        positions = (
            [*start[:axis], start[axis] + lane, *start[axis:][1:]]
            for lane in range(self.at.vectors.lanes)
        )
        return [self.at.offset(at) for at in positions]

    def load(self, position: Position, mask: Mask = None, axis: int = -1) -> Scalar:
        if self.at.step(axis) == 0:
            return self.memory.element(self.at.offset(position))
        if self._is_wide(axis):
            return load_aligned(self.memory, self.at.offset(position), self.at.vectors.lanes)
        return join([self.memory.element(offset) for offset in self._each_lane(position, axis)])

    def store(self, position: Position, value: Scalar, mask: Mask = None) -> None:
        vectors = self.at.vectors
        if self.at.step(-1) == 0:
            self.memory.store_element(self.at.offset(position), vectors.first(value))
        elif self._is_wide(-1):
            store_aligned(self.memory, self.at.offset(position), value, vectors.lanes)
        else:
            elements = split(vectors.now(value), vectors.lanes)
            for offset, element in zip(self._each_lane(position, -1), elements):
                self.memory.store_element(offset, element)


@dataclass(frozen=True)
class Width:
    """A vector width that holds if each of `doubts` turns out a multiple of it.

    Otherwise it is 1.
    """

    lanes: int
    doubts: tuple[Size, ...] = ()

    @staticmethod
    def dividing(sizes: Iterable[Size], most: int) -> "Width":
        sizes = list(dict.fromkeys(sizes))
        lanes = math.gcd(most, *(size for size in sizes if isinstance(size, int)))
        doubts = [size for size in sizes if divide_exactly(size, lanes) is None]
        needed = (
            size
            for size in doubts
            if not any(x != size and divide_exactly(size, x) is not None for x in doubts)
        )
        return Width(lanes, tuple(needed))

    def holds(self, value_of_size: Callable[[Size], Index]) -> ir.Value:
        remainders = (value_of_size(size) % self.lanes for size in self.doubts)
        return is_equal(functools.reduce(lambda a, b: a + b, remainders), 0)
