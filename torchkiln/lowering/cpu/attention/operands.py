"""How flash attention keeps its operands in scratch: as f32, or as pairs of bf16.

Either way a step of a product reads one 32-bit word from each operand.
"""

from collections.abc import Sequence

from torchkiln.common.dtypes import F32, I32
from torchkiln.dialect.scalar import Scalar
from torchkiln.lowering.cpu.gemm.micro.instructions import vdpbf16ps
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.kernels.vectors import Vectors
from torchkiln.lowering.maths import bf16_bits

_HALF_A_STEP, _LOW_HALF = 0x8000, 0xFFFF  # Of a bf16's last bit; of a word.


class Floats:
    per_word, suffix = 1, ""

    def tile(self, shape: TileShape, lanes: int) -> RegisterTile:
        return RegisterTile(*shape, lanes)

    def across(self, rows: Sequence[Scalar]) -> Scalar:
        """Packs `per_word` vectors so that each word holds the same lane of them all."""
        return rows[0]

    def weights_across(self, rows: Sequence[Scalar]) -> Scalar:
        """Does the same for a softmax's weights. Their sum keeps any NaN, so they need not."""
        return rows[0]

    def along(self, vectors: Vectors, row: Sequence[Scalar]) -> Scalar:
        """Packs `per_word` vectors of one row so that each word holds neighbours."""
        return row[0]


class Bf16Pairs(Floats):
    per_word, suffix = 2, "_bf16"

    def tile(self, shape: TileShape, lanes: int) -> RegisterTile:
        return RegisterTile(*shape, lanes, vdpbf16ps)

    def across(self, rows: Sequence[Scalar]) -> Scalar:
        low, high = map(bf16_bits, rows)
        return ((low & _LOW_HALF) | (high << 16)).bitcast(F32)

    def weights_across(self, rows: Sequence[Scalar]) -> Scalar:
        low, high = (x.bitcast(I32) + _HALF_A_STEP for x in rows)
        return (((low >> 16) & _LOW_HALF) | (high & ~_LOW_HALF)).bitcast(F32)

    def along(self, vectors: Vectors, row: Sequence[Scalar]) -> Scalar:
        halves = (range(start, 2 * vectors.lanes, 2) for start in (0, 1))
        return self.across([vectors.shuffle(row[0], row[1], picks) for picks in halves])
