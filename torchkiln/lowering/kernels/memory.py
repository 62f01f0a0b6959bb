"""Loads and stores, at flat offsets and through layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from torch_mlir import ir
from torch_mlir.dialects import memref, vector

from torchkiln.analysis.layout import Axis, Layout
from torchkiln.common.dtypes import BOOL, I8, I32, I64, DType
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.builder import parse_type
from torchkiln.ir.index import Index, index_value, unravel
from torchkiln.ir.sizes import Size, product, static
from torchkiln.lowering.kernels.control import either
from torchkiln.lowering.kernels.vectors import ALWAYS, Mask, Vectors, both, held_as, integer, wrap

Position = Sequence[Index]


def stored_as(dtype: DType) -> DType:
    return I8 if dtype is BOOL else dtype


@dataclass(frozen=True)
class Memory:
    """A flat run of elements. Lanes outside a mask are never touched, and load as zero.

    Most masks turn out full, so where a masked access is slow, a branch goes around it.
    """

    memref: ir.Value
    dtype: DType
    vectors: Vectors

    @property
    def unit_bytes(self) -> int:
        """How far apart neighbouring offsets are."""
        return self.dtype.bytes

    def _loaded(self, value: ir.Value) -> Scalar:
        return self.vectors.now(wrap(value, stored_as(self.dtype)).to(self.dtype))

    def _mask_and_zeros(self, mask: Mask) -> list[ir.Value]:
        return self.vectors.values(
            [ALWAYS if mask is None else mask, number(0, stored_as(self.dtype))]
        )

    def element(self, offset: Index) -> Scalar:
        return self._loaded(memref.load(self.memref, [index_value(offset)]))

    def element_if(self, present: Scalar, offset: Index) -> Scalar:
        """Loads an element if `present`. Otherwise it reads nothing, and gives zero."""
        (found,) = either(
            self.vectors.number(present),
            lambda: [self.vectors.number(self.element(offset))],
            lambda: [self.vectors.number(number(0, self.dtype))],
            [parse_type(held_as(self.dtype))],
        )
        return wrap(found, self.dtype)

    def load(self, offset: Index, mask: Mask = None) -> Scalar:
        place, type = [index_value(offset)], self.vectors.type(stored_as(self.dtype))

        def plain() -> list[ir.Value]:
            return [vector.load(type, self.memref, place)]

        def masked() -> list[ir.Value]:
            return [vector.maskedload(type, self.memref, place, *self._mask_and_zeros(mask))]

        if mask is None:
            return self._loaded(*plain())
        masks, mask = self.vectors.masks, self.vectors.now(mask)
        if masks == "all" or (masks == "word loads" and self.dtype.bytes >= 4):
            return self._loaded(*masked())
        return self._loaded(*either(self.vectors.is_full(mask), plain, masked, [type]))

    def gather(self, offset: Index, offsets: Scalar, mask: Mask) -> Scalar:
        place, type = [index_value(offset)], self.vectors.type(stored_as(self.dtype))
        lanes = [self.vectors.value(offsets), *self._mask_and_zeros(mask)]
        return self._loaded(vector.gather(type, self.memref, place, *lanes))

    def store(self, offset: Index, value: Scalar, mask: Mask = None) -> None:
        place, stored = [index_value(offset)], self._to_store(value)
        if mask is None:
            vector.store(stored, self.memref, place)
            return
        mask = self.vectors.now(mask)
        masked = partial(vector.maskedstore, self.memref, place, self.vectors.value(mask), stored)
        if self.vectors.masks == "all":
            masked()
        else:
            either(
                self.vectors.is_full(mask),
                lambda: vector.store(stored, self.memref, place).results,
                lambda: masked().results,
            )

    def scatter(self, offset: Index, offsets: Scalar, value: Scalar, mask: Mask) -> None:
        lanes = self.vectors.values([offsets, ALWAYS if mask is None else mask])
        vector.scatter(None, self.memref, [index_value(offset)], *lanes, self._to_store(value))

    def store_element(self, offset: Index, value: Scalar) -> None:
        element = self.vectors.number(value.to(stored_as(self.dtype)))
        memref.store(element, self.memref, [index_value(offset)])

    def _to_store(self, value: Scalar) -> ir.Value:
        return self.vectors.value(value.to(self.dtype).to(stored_as(self.dtype)))

    def prefetch(self, offset: Index, *, is_near: bool = False) -> None:
        """Prefetches into the L2 cache, or if it `is_near` into L1.

        The offset may be past the end.
        """
        place, hint = [index_value(offset)], 3 if is_near else 2
        memref.prefetch(self.memref, place, is_write=False, locality_hint=hint, is_data_cache=True)


@dataclass(frozen=True)
class Addressing:
    """A layout inside a kernel."""

    layout: Layout
    size: Callable[[Size], Index]
    vectors: Vectors
    aligned: bool  # Whether vectors start at multiples of their width, and so stay within a run.

    def along(self, axis: int, position: Index) -> Index:
        runs = self.layout.axes[axis]
        parts = unravel(position, [self.size(run.size) for run in runs])
        return sum((part * self.size(run.stride) for part, run in zip(parts, runs)), 0)

    def offset(self, position: Position) -> Index:
        parts = (self.along(axis, index) for axis, index in enumerate(position))
        return sum(parts, self.size(self.layout.offset))

    def step(self, axis: int) -> Size | None:
        """Returns the distance from lane to lane, if it is even."""
        runs = self.layout.axes[axis]
        if not runs or self.vectors.lanes == 1:
            return 0
        if len(runs) > 1 and not (self.aligned and self.vectors.divides(runs[-1].size)):
            return None
        return runs[-1].stride

    def lanes(self, position: Position, axis: int) -> tuple[Index, Scalar]:
        """Returns an offset, and each lane's distance from it."""
        runs: Axis = self.layout.axes[axis]
        known = static(run.size * run.stride for run in runs)
        dtype = I32 if known is not None and sum(known) < 1 << 26 else I64
        if (step := self.step(axis)) is not None:
            lanes = self.vectors.table(range(self.vectors.lanes), dtype)
            return self.offset(position), lanes * integer(self.size(step), dtype)
        rest = self.vectors.counting(integer(position[axis], dtype))
        distances = number(0, dtype)
        for run in reversed(runs):
            extent = integer(self.size(run.size), dtype)
            distances += (rest if run is runs[0] else rest % extent) * integer(
                self.size(run.stride), dtype
            )
            rest = rest / extent
        start = [
            0 if other == axis % len(position) else index for other, index in enumerate(position)
        ]
        return self.offset(start), distances


@dataclass(frozen=True)
class Buffer:
    """A tensor inside a kernel. Vectors lie along `axis`, which is the last unless named."""

    memory: Memory
    at: Addressing

    def element(self, position: Position) -> Scalar:
        return self.memory.element(self.at.offset(position))

    def load(self, position: Position, mask: Mask = None, axis: int = -1) -> Scalar:
        step = self.at.step(axis)
        if step == 0:
            return self.element(position)
        if step == 1:
            return self.memory.load(self.at.offset(position), mask)
        return self.memory.gather(*self.at.lanes(position, axis), mask)

    def store(self, position: Position, value: Scalar, mask: Mask = None) -> None:
        if self.at.step(-1) == 1:
            self.memory.store(self.at.offset(position), value, mask)
        elif self.at.step(-1) == 0:
            self.memory.store_element(self.at.offset(position), self.memory.vectors.first(value))
        elif (piece := self._piece(position[-1])) is not None:
            # A few masked stores are much faster than a scatter.
            vectors, first = self.memory.vectors, cast(int, position[-1])
            pieces = vectors.table([(first + lane) // piece for lane in range(vectors.lanes)], I32)
            value, total = vectors.now(value), product(run.size for run in self.at.layout.axes[-1])
            for start in range(
                first // piece * piece, min(first + vectors.lanes, cast(int, total)), piece
            ):
                offset = self.at.offset([*position[:-1], start]) + (first - start)
                self.memory.store(offset, value, both(mask, pieces.equals(start // piece)))
        else:
            self.memory.scatter(*self.at.lanes(position, -1), value, mask)

    def _piece(self, column: Index) -> int | None:
        """Returns the length of the contiguous pieces along the last axis, if a vector spans
        few of them.
        """
        runs = self.at.layout.axes[-1]
        sizes = static(run.size for run in runs)
        return sizes[-1] if sizes and isinstance(column, int) and runs[-1].stride == 1 else None

    def prefetch(self, position: Position, ahead: Index = 0) -> None:
        self.memory.prefetch(self.at.offset(position) + ahead)
