"""Matmul and convolution as `linalg.generic` contractions."""

from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.common.dtypes import DType
from torchkiln.dialect import Conv, Matmul, build, scalar
from torchkiln.dialect.scalar import SSA, Scalar, indices
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor, TensorType, from_builtin, to_builtin
from torchkiln.lowering.host.shape_materialization import Sizes
from torchkiln.lowering.portable.linalg import evaluate, filled, generic, loop

PASS = Pass("lower-contractions", "Lower kiln.matmul and kiln.conv to linalg")


def _contract(
    type: TensorType, depth: int, *operands: tuple[Tensor, Sequence[int | ir.AffineExpr]]
) -> Tensor:
    """Builds a contraction.

    The result's axes are the first loops, and `depth` more are summed over.
    """
    dtypes: list[DType] = [*(tensor.dtype for tensor, _ in operands), type.dtype]

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        left, right, total = (Scalar(SSA, (), *pair) for pair in zip(dtypes, arguments))
        return evaluate([total + left.to(type.dtype) * right.to(type.dtype)], {})

    loops = type.rank + depth
    inputs = [(to_builtin(tensor), axes) for tensor, axes in operands]
    output = (filled(Sizes(), type, 0), range(type.rank))
    return from_builtin(generic(loops, range(type.rank, loops), inputs, [output], body)[0], type)


@PASS.rewrite(Matmul)
def matmul(op: Matmul) -> Tensor:
    *batch, rows, columns = op.type.shape
    depth = op.lhs.shape[-1]
    if op.rhs.rank == 2:
        type = op.type.with_shape((product(batch) * rows, columns))
        lhs = build.reshape(op.lhs, (type.shape[0], depth))
        return build.reshape(_contract(type, 1, (lhs, [0, 2]), (op.rhs, [2, 1])), op.type.shape)
    lhs, rhs = (
        build.reshape(build.broadcast(x, (*batch, *x.shape[-2:])), (product(batch), *x.shape[-2:]))
        for x in (op.lhs, op.rhs)
    )
    type = op.type.with_shape((product(batch), rows, columns))
    return build.reshape(_contract(type, 1, (lhs, [0, 1, 3]), (rhs, [0, 3, 2])), op.type.shape)


def padded_input(op: Conv) -> Tensor:
    """Returns exactly the part of the padded input that the windows cover."""
    geometry = zip(op.type.shape[1:-1], op.stride, op.window, op.dilation)
    space = [
        (size - 1) * stride + (taps - 1) * dilation + 1 for size, stride, taps, dilation in geometry
    ]
    shape = (op.input.shape[0], *space, op.input.shape[-1])
    if shape == op.input.shape and not any(op.padding):
        return op.input
    at = [index - before for index, before in zip(indices(shape), (0, *op.padding, 0))]
    return build.compute(
        shape, build.lookup_or(op.input, at, scalar.number(op.fill, op.input.dtype)), "pad"
    )


@PASS.rewrite(Conv)
def convolution(op: Conv) -> Tensor:
    spatial, x = len(op.stride), padded_input(op)
    inputs, outputs = op.weight.shape[-2], op.weight.shape[-1] // op.groups
    # IREE recognizes plain and depthwise convolutions only without their unit axes.
    groups = [op.groups] if op.groups > 1 else []
    depthwise = bool(groups) and (inputs, outputs) == (1, 1)
    summed, made = ([], []) if depthwise else ([inputs], [outputs])
    type = op.type.with_shape((*op.type.shape[:-1], *groups, *made))
    group = [spatial + 1] if groups else []
    taps = range(type.rank, type.rank + spatial)
    channel, output = ([], []) if depthwise else ([type.rank + spatial], [type.rank - 1])
    space = [
        loop(axis + 1) * op.stride[axis] + loop(tap) * op.dilation[axis]
        for axis, tap in enumerate(taps)
    ]
    image = build.reshape(x, (*x.shape[:-1], *groups, *summed)), [0, *space, *group, *channel]
    weight = build.reshape(op.weight, (*op.window, *summed, *groups, *made))
    result = _contract(
        type, spatial + len(summed), image, (weight, [*taps, *channel, *group, *output])
    )
    return build.reshape(result, op.type.shape)
