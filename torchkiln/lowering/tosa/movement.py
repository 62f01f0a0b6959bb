"""Views and concatenation as TOSA."""

from torchkiln.dialect import Broadcast, Concat, Reshape, Slice, Transpose
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.tosa import ops

PASS = Pass("tosa-movement", "Lower views and concatenation to TOSA")


@PASS.rewrite(Reshape)
def reshape(op: Reshape) -> Tensor:
    return ops.deliver(ops.fetch(op.input), op.type)


@PASS.rewrite(Transpose)
def transpose(op: Transpose) -> Tensor:
    return ops.deliver(ops.transpose(ops.fetch(op.input), op.order), op.type)


@PASS.rewrite(Broadcast)
def broadcast(op: Broadcast) -> Tensor:
    return ops.deliver(ops.broadcast(ops.fetch(op.input), ops.sizes_of(op.type.shape)), op.type)


@PASS.rewrite(Concat)
def concat(op: Concat) -> Tensor:
    pieces = [ops.fetch(piece) for piece in op.inputs]
    return ops.deliver(
        ops.op("concat", pieces, ops.sizes_of(op.type.shape), op.type.dtype, axis=ops.i32(op.axis)),
        op.type,
    )


@PASS.rewrite(Slice)
def slice_(op: Slice) -> Tensor:
    """Lowers a slice.

    TOSA has no step, so the axis is split by it and the first of each part is kept.
    """
    x, (start, count) = ops.fetch(op.input), ops.sizes_of((op.start, op.type.shape[op.axis]))
    before, after, span = x.shape[: op.axis], x.shape[op.axis + 1 :], (count - 1) * op.step + 1
    x = ops.window(
        x, [start * (axis == op.axis) for axis in range(len(x.shape))], (*before, span, *after)
    )
    if op.step > 1:
        x = ops.pad(x, [(0, (op.step - 1) * (axis == op.axis)) for axis in range(len(x.shape))])
        x = ops.reshape(x, (*before, count, op.step, *after))
        x = ops.window(x, [0] * len(x.shape), (*before, count, 1, *after))
    return ops.deliver(x, op.type)
