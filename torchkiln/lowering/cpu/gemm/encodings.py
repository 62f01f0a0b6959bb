"""How weights lie in the panels that a tile reads, and how it gets them into registers."""

from dataclasses import dataclass
from typing import Protocol

from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect import Conv, build
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size, ceil_div, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.gemm.packing import Packing, pack_constant
from torchkiln.lowering.cpu.gemm.panels import pack
from torchkiln.lowering.kernels.memory import Memory


class Encoding(Protocol):
    def steps(self, k_size: Size) -> Size:
        """Returns the number of steps that cover so many weights of one column."""

    def step_bytes(self, weight: DType) -> int:
        """Returns the bytes that one step takes in each column."""

    def pack_matrix(self, matrix: Tensor, columns: int, parts: int = 1) -> Tensor:
        """Packs `[..., K, parts * N]` as `[..., panels, steps, columns]`."""

    def pack_windows(self, op: Conv, columns: int, planar: bool = False) -> Tensor:
        """Packs a convolution's weight as `[groups, panels, steps, columns]`.

        The steps go by tap, or if `planar` by channel.
        """

    def load(self, panel: Memory, offset: Index) -> Scalar:
        """Loads one vector of one step."""


@dataclass(frozen=True)
class Elements:
    """An encoding with one weight at each step: of `dtype`, or of one that widens in registers."""

    dtype: DType = F32

    def steps(self, k_size: Size) -> Size:
        return k_size

    def step_bytes(self, weight: DType) -> int:
        return weight.bytes

    def pack_matrix(self, matrix: Tensor, columns: int, parts: int = 1) -> Tensor:
        return pack(matrix, columns, parts)

    def pack_windows(self, op: Conv, columns: int, planar: bool = False) -> Tensor:
        if array_of(op.weight) is not None:
            return pack_constant(Packing(columns, groups=op.groups, planar=planar), op.weight)
        taps, (inputs, outputs) = product(op.window), op.weight.shape[-2:]
        split = build.reshape(op.weight, (taps, inputs, op.groups, outputs // op.groups))
        moved = build.transpose(split, (2, 1, 0, 3) if planar else (2, 0, 1, 3))
        return pack(build.reshape(moved, (op.groups, taps * inputs, split.shape[-1])), columns)

    def load(self, panel: Memory, offset: Index) -> Scalar:
        return panel.vectors.now(panel.load(offset).to(self.dtype))


@dataclass(frozen=True)
class Words:
    """An encoding with `count` narrow weights at each step, neighbours along K.

    They must be constants. Zeros pad each tap's steps to a `multiple`.
    """

    count: int
    multiple: int = 1

    def steps(self, k_size: Size) -> Size:
        return ceil_div(k_size, self.count * self.multiple) * self.multiple

    def step_bytes(self, weight: DType) -> int:
        return self.count * weight.bytes

    def pack_matrix(self, matrix: Tensor, columns: int, parts: int = 1) -> Tensor:
        return self._pack(matrix, columns, None, parts)

    def pack_windows(self, op: Conv, columns: int, planar: bool = False) -> Tensor:
        return self._pack(op.weight, columns, op.groups, 1)

    def _pack(self, weight: Tensor, columns: int, groups: int | None, parts: int) -> Tensor:
        return pack_constant(Packing(columns, parts, groups, self.count, self.multiple), weight)

    def load(self, panel: Memory, offset: Index) -> Scalar:
        return panel.load(offset)
