"""bf16 products on the register tile. Each product is exact, and the sums are in f32."""

from __future__ import annotations

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import BF16, F32, I64
from torchkiln.dialect.scalar import Scalar
from torchkiln.lowering.cpu.gemm.encodings import Words
from torchkiln.lowering.cpu.gemm.micro import instructions
from torchkiln.lowering.cpu.gemm.micro.dot_products import DotProduct
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.micro.paired_tile import PairedTile
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.kernels.vectors import Vectors


class Vdpbf16ps(DotProduct):
    held, total, suffix = BF16, F32, "_bf16"

    def _step(self, vectors: Vectors, total: Scalar, inputs: Scalar, weights: Scalar) -> Scalar:
        return instructions.vdpbf16ps(vectors, total, inputs, weights)


class _Bfmmla(Vdpbf16ps):
    word, spare = I64, 3

    def tile(self, shape: TileShape) -> RegisterTile:
        rows, encoding = shape.rows // 2 * 2, Words(self.per_word)
        return PairedTile(rows, shape.width, self.machine.lanes, instructions.bfmmla, F32, encoding)


def bf16_kernel(machine: Machine) -> MicroKernel:
    return (_Bfmmla if machine.bf16_product == "bfmmla" else Vdpbf16ps)(machine, BF16)
