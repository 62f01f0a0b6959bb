"""Plain multiply-adds, on rows as they lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torchkiln.analysis.layout import Layout, locate
from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect import Conv, Matmul, build
from torchkiln.ir.index import Index
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.conv.patches import Patch, PixelPatch, PlanarPatch
from torchkiln.lowering.cpu.gemm.encodings import Elements
from torchkiln.lowering.cpu.gemm.micro.interface import FusedOp, Rows
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.kernels.kernel import Kernel


def in_f32(tensor: Tensor) -> Tensor:
    if tensor.dtype.widened is not F32:
        raise NoMatch(f"there is no kernel for {tensor.dtype}")
    if 0 in tensor.shape:
        raise NoMatch("an operand is empty")
    return build.convert(tensor, F32)


@dataclass
class Fma:
    machine: Machine
    spare: int = 0
    dtype: DType = F32  # Of the accumulators.
    suffix = ""

    def tiles(self, columns: int, parts: int = 1) -> list[RegisterTile]:
        ranked = RegisterTile.ranked(self.machine, columns, parts=parts, spare=self.spare)
        return [self.tile(plain.shape) for plain in ranked]

    def tile(self, shape: TileShape) -> RegisterTile:
        return RegisterTile(
            *shape, self.machine.lanes, dtype=self.dtype, encoding=Elements(self.dtype)
        )

    def corrected(self, op: FusedOp, weight: Tensor) -> FusedOp:
        return op

    def left_operand(self, op: Matmul) -> Tensor:
        return build.convert(op.lhs, self.dtype)

    def reads(self, layout: Layout) -> bool:
        return layout.stride(-1) is not None

    def reads_in_place(self, rows: Tensor) -> int | None:
        return 1 if self.dtype is F32 else None

    def most_rows(self, steps: int) -> float:
        return math.inf

    def prepare(self, kernel: Kernel, rows: Rows, count: Index, most: int, k_size: int) -> Rows:
        return rows

    def patch(self, op: Conv, window: Sequence[int], block: Sequence[int]) -> Patch:
        """Returns the patch to gather into.

        An image of a few planes is read without a transpose.
        """
        channels, lanes = cast(int, op.weight.shape[-2]), self.machine.lanes
        has_planes = locate(op.input)[1].stride(-2) == 1 and op.input.shape[-2] != 1
        kind = PlanarPatch if has_planes and channels < lanes and not op.fill else PixelPatch
        return kind(op, window, block, channels, lanes)
