"""Changing the operands of the contractions that IREE would fail on."""

from torchkiln.analysis.layout import locate
from torchkiln.common.dtypes import BF16, F16
from torchkiln.dialect import Conv, Map, Matmul, build, producer
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("store-operands", "Store transposed and widened operands, for IREE's SPIR-V backend")
# IREE would use an `mma` that these cards lack, and crash.
FOR_OLDER_CUDA = Pass("widen-operands", "Widen f16 inputs, for NVIDIA cards before sm_80")


def _widened(tensor: Tensor) -> Tensor:
    return build.copy(tensor, tensor.dtype.widened)


def _stored(tensor: Tensor) -> Tensor:
    behind, layout = locate(tensor)
    if layout.stride(-1) != 1:
        return build.copy(tensor)
    source = producer(behind, Map)
    if source and source.body[0].op == "arith.extf" and len(source.types) == 1:
        return source.but(stored=True).emit() if behind == tensor else build.copy(tensor)
    return tensor


@PASS.rewrite(Matmul)
def matmul(op: Matmul) -> Tensor | None:
    lhs, rhs = _stored(op.lhs), _stored(op.rhs)
    return None if (lhs, rhs) == (op.lhs, op.rhs) else op.but(lhs=lhs, rhs=rhs).emit()


@PASS.rewrite(Conv)
def convolution(op: Conv) -> Tensor | None:
    if op.input.dtype is not BF16:
        return None
    return op.but(input=_widened(op.input), weight=_widened(op.weight)).emit()


@FOR_OLDER_CUDA.rewrite(Matmul)
def half_matmul(op: Matmul) -> Tensor | None:
    return op.but(lhs=_widened(op.lhs)).emit() if op.lhs.dtype is F16 else None


@FOR_OLDER_CUDA.rewrite(Conv)
def half_convolution(op: Conv) -> Tensor | None:
    return op.but(input=_widened(op.input)).emit() if op.input.dtype is F16 else None
