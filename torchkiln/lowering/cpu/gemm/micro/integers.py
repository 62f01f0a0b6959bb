"""8-bit products on the register tile. One step multiplies a word of neighbouring inputs.

Every route sums in int32. `pmaddubsw` is used only for weights that cannot make it saturate.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import I8, I16, I32, I64, U8, DType
from torchkiln.dialect.scalar import Scalar
from torchkiln.lowering.cpu.gemm.encodings import Words
from torchkiln.lowering.cpu.gemm.micro import instructions
from torchkiln.lowering.cpu.gemm.micro.dot_products import DotProduct
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.micro.paired_tile import PairedTile
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.kernels.vectors import Vectors, wrap


class Vnni(DotProduct):
    held = U8

    def _step(self, vectors: Vectors, total: Scalar, inputs: Scalar, weights: Scalar) -> Scalar:
        return instructions.vnni(vectors, total, inputs, weights)


class _Sdot(DotProduct):
    held = I8

    def _step(self, vectors: Vectors, total: Scalar, inputs: Scalar, weights: Scalar) -> Scalar:
        return instructions.sdot(vectors, total, weights, inputs)  # The last may be one lane.

    def tile(self, shape: TileShape) -> RegisterTile:
        return replace(super().tile(shape), is_dot_product=True)


class _Smmla(_Sdot):
    word, spare = I64, 3

    def tile(self, shape: TileShape) -> RegisterTile:
        rows, encoding = shape.rows // 2 * 2, Words(self.per_word)
        return PairedTile(rows, shape.width, self.machine.lanes, instructions.smmla, I32, encoding)


class _Pmaddubsw(DotProduct):
    held, spare = U8, 1

    def _step(self, vectors: Vectors, total: Scalar, inputs: Scalar, weights: Scalar) -> Scalar:
        pairs = instructions.pmaddubsw(vectors, inputs, weights)
        return instructions.fenced(vectors, total + instructions.widened_pairs(vectors, pairs))


class Pmaddwd(DotProduct):
    held = I16

    def _step(self, vectors: Vectors, total: Scalar, inputs: Scalar, weights: Scalar) -> Scalar:
        count = 2 * vectors.lanes
        left = instructions.bits(vectors.value(inputs), count, "i16")
        narrow = I16 if weights.dtype is I32 else I8  # A word holds two weights.
        right = wrap(instructions.bits(vectors.value(weights), count, narrow.mlir), narrow)
        return instructions.fenced(vectors, total + instructions.pmaddwd(vectors, left, right))


_BY_INSTRUCTION: dict[str | None, Callable[[Machine, DType], DotProduct]] = {
    "vnni": Vnni,
    "sdot": _Sdot,
    "smmla": _Smmla,
    "pmaddubsw": _Pmaddubsw,
    None: Pmaddwd,
}


def _may_saturate(weight: np.ndarray) -> bool:
    """Returns whether two neighbours along K, times 255 each, can pass 16 bits."""
    pairs = weight[..., : weight.shape[-2] - 1 : 2, :].astype(np.int16) + weight[..., 1::2, :]
    return bool(np.abs(pairs).max(initial=0) > 128)


def integer_kernel(machine: Machine, given: DType, weight: np.ndarray) -> MicroKernel:
    kind = machine.dot_product
    return _BY_INSTRUCTION[None if kind == "pmaddubsw" and _may_saturate(weight) else kind](
        machine, given
    )
