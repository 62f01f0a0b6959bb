"""The MMA interface: how a block computes its tile, which is all that differs from GPU to GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torchkiln.common.dtypes import DType
from torchkiln.common.gpus import Tiling
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.gpu.operands import TileRows
from torchkiln.lowering.gpu.vectors import ThreadVectors, Width
from torchkiln.lowering.kernels.kernel import Kernel

Step = Callable[[Scalar, Scalar, Scalar], Scalar]  # Adds the term of two elements to a total.
Store = Callable[[Kernel, Index, Index, Sequence[Scalar]], None]  # At a row and column of a tile.


def multiply_add(total: Scalar, left: Scalar, right: Scalar) -> Scalar:
    return left.apply("fma", right, total) if total.dtype.is_float else total + left * right


def dot(left: Sequence[Scalar], right: Sequence[Scalar], total: Scalar) -> Scalar:
    for a, b in zip(left, right):
        total = multiply_add(total, a, b)
    return total


@dataclass(frozen=True)
class Accumulators:
    """A thread's share of a tile, by row and column from its first."""

    at: dict[tuple[int, int], Scalar]
    scalars: ThreadVectors

    @property
    def own_rows(self) -> list[int]:
        return list(dict.fromkeys(row for row, _ in self.at))

    @property
    def own_columns(self) -> list[int]:
        return list(dict.fromkeys(column for _, column in self.at))

    @property
    def values(self) -> list[Scalar]:
        return list(self.at.values())

    def holding(self, values: Sequence[Scalar]) -> Self:
        return replace(self, at=dict(zip(self.at, values, strict=True)))

    def mapped(self, change: Callable[[int, int, Scalar], Scalar]) -> Self:
        changed = [change(*place, x) for place, x in self.at.items()]
        return self.holding(self.scalars.evaluate(changed))


@dataclass(frozen=True)
class BlockTile:
    """A block's task. Of each part, only the first `rows` and `columns` are stored."""

    tiling: Tiling
    left: TileRows
    right: TileRows
    first_step: Index
    steps: Index
    parts: int
    rows: Index
    columns: Index
    store: Store
    width: Width  # Of the vectors that `store` can take.


class Mma(ABC):
    products_per_cycle: int  # On one multiprocessor.
    most_accumulators: int  # That a thread's registers hold, beside the operands.

    def __init__(self, left: DType, right: DType) -> None:
        self.left, self.right = left, right  # In shared memory.
        self.total = accumulator_dtype(left)

    def for_warps(self, count: int, rows_each: int) -> Mma:
        """Returns the MMA to use where so many warps lie above each other."""
        return self

    def for_tiling(self, tiling: Tiling) -> Mma:
        return self.for_warps(tiling.warps_down, tiling.rows // tiling.warps_down)

    def rows_read(self, tiling: Tiling) -> int:
        """Counts the rows that a block reads from shared memory in one step."""
        return tiling.rows * tiling.warps_across + tiling.columns * tiling.warps_down

    def lag(self, tiling: Tiling) -> int:
        """Returns how many steps' products may still be running when the next is started."""
        return 0

    def steps_ahead(self, tiling: Tiling) -> int:
        """Returns how many steps are loading while one is multiplied."""
        return tiling.buffers - 1 - self.lag(tiling)

    @abstractmethod
    def compute(self, kernel: Kernel, tile: BlockTile) -> None: ...
