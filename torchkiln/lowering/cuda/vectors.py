"""A thread's arithmetic on CUDA, where sums keep their order and exp2 is one instruction."""

from torchkiln.common.dtypes import F32, I8, I32, U8, DType
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.builder import intrinsic, value_of
from torchkiln.ir.index import Index
from torchkiln.lowering import maths
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, ThreadVectors, join, load_aligned, split
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import is_uniform, wrap

# Within 2 ulp.
_INTRINSICS = {
    "math.exp2": "llvm.nvvm.ex2.approx",
    f"math.{maths.NORMAL_EXP2}": "llvm.nvvm.ex2.approx.ftz",
}


class CudaVectors(ThreadVectors):
    _FUNCTIONS = maths.FOR_CUDA
    STORES_WHOLE = True

    def _build(self, node: Scalar, operands: list[Scalar]) -> Scalar:
        if node.op not in _INTRINSICS or node.dtype is not F32:
            return super()._build(node, operands)
        values = SCALARS.values(split(operands[0], 1 if is_uniform(operands[0]) else self.lanes))
        calls = (intrinsic(_INTRINSICS[node.op], [x], x.type) for x in values)
        return join([wrap(call.result, F32) for call in calls])

    def converted(self, value: Scalar, dtype: DType) -> Scalar:
        if value.dtype is I8 and dtype.is_float:
            # As the low bits of 2²³ + 128. The instruction that converts has a quarter of the rate.
            biased = (value.reinterpreted(U8) ^ 128).to(I32) | 0x4B000000
            value = biased.bitcast(F32) - (2.0**23 + 128)
        return super().converted(value, dtype)

    def load_bytes(self, memory: Memory, offset: Index) -> list[Scalar]:
        bytes = load_aligned(memory, offset, WIDEST).detail.value
        return split(wrap(value_of("llvm.bitcast", [bytes], ThreadVectors(4).type(I32)), I32), 4)

    def dot_of_bytes(self, piece: Scalar, word: Scalar, total: Scalar) -> Scalar:
        operands = SCALARS.values([piece, word, total])
        return wrap(intrinsic("llvm.nvvm.idp4a.s.s", operands, operands[0].type).result, I32)


CUDA_SCALARS = CudaVectors(1)
