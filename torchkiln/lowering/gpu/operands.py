"""Storing the operands that IREE's SPIR-V backend would fuse into a contraction, and fail on."""

from torchkiln.common.dtypes import BF16
from torchkiln.dialect import Conv, Map, Matmul, build, producer
from torchkiln.dialect.scalar import read
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.kernels.layout import locate

PASS = Pass("store-operands", "Store transposed and widened operands, for IREE's SPIR-V backend")


def _stored(tensor: Tensor) -> Tensor:
    behind, layout = locate(tensor)
    if layout.stride(-1) != 1:
        return build.copy(tensor)
    source = producer(behind, Map)
    if source and source.body[0].op == "arith.extf" and len(source.types) == 1:
        return source.but(label="copy").emit() if behind == tensor else build.copy(tensor)
    return tensor


@PASS.rule(Matmul)
def matmul(op: Matmul) -> Tensor | None:
    lhs, rhs = _stored(op.lhs), _stored(op.rhs)
    return None if (lhs, rhs) == (op.lhs, op.rhs) else op.but(lhs=lhs, rhs=rhs).emit()


@PASS.rule(Conv)
def convolution(op: Conv) -> Tensor | None:
    if op.input.dtype is not BF16:
        return None
    image, weight = (
        build.compute(x.shape, read(x).widened(), "copy") for x in (op.input, op.weight)
    )
    return op.but(input=image, weight=weight).emit()
