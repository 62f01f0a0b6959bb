"""Dot products of int4 weights, stored from 0 to 15, and int8 inputs, four in each word."""

from dataclasses import dataclass

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import I16, I32
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.lowering.cpu.gemm.micro import instructions
from torchkiln.lowering.kernels.vectors import Vectors, wrap


@dataclass(frozen=True)
class Int4Dot:
    """Sums one block.

    With `pmaddubsw` the sums stay in 16 bits, since 16 × 15 × 127 is below 2¹⁵.
    """

    machine: Machine
    vectors: Vectors

    @property
    def _is_narrow(self) -> bool:
        return self.machine.dot_product == "pmaddubsw"

    def start(self, correction: Scalar) -> Scalar:
        return self.vectors.splat(number(0, I32) if self._is_narrow else correction)

    def add(self, total: Scalar, int4: Scalar, inputs: Scalar) -> Scalar:
        vectors, kind = self.vectors, self.machine.dot_product
        if kind == "vnni":
            return instructions.vnni(vectors, total, int4, inputs)
        if kind in ("sdot", "smmla"):
            return instructions.sdot(vectors, total, int4, inputs)
        if self._is_narrow:
            pairs = instructions.pmaddubsw(vectors, int4, inputs)
            halves = Vectors(2 * vectors.lanes).value(wrap(pairs, I16) + self._halves(total))
            total = wrap(instructions.bits(halves, vectors.lanes, "i32"), I32)
            return vectors.now(instructions.fenced(vectors, total))
        return vectors.now(total + self._plain(int4, inputs))

    def finish(self, total: Scalar, correction: Scalar) -> Scalar:
        if not self._is_narrow:
            return total
        halves = Vectors(2 * self.vectors.lanes).value(self._halves(total))
        return instructions.widened_pairs(self.vectors, halves) + correction

    def _halves(self, words: Scalar) -> Scalar:
        count = 2 * self.vectors.lanes
        return wrap(instructions.bits(self.vectors.value(words), count, "i16"), I16)

    def _plain(self, int4: Scalar, inputs: Scalar) -> Scalar:
        pairs, x, y = Vectors(2 * self.vectors.lanes), self._halves(int4), self._halves(inputs)
        even = instructions.pmaddwd(self.vectors, pairs.value(x & 15), pairs.now(y << 8 >> 8))
        return even + instructions.pmaddwd(self.vectors, pairs.value(x >> 8), pairs.now(y >> 8))
