"""Pointwise convolutions as matmuls, and transposed ones as a matmul and a gather."""

import math

import numpy as np

from torchkiln.common.dtypes import BOOL
from torchkiln.dialect import Conv, Matmul, build, scalar
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import ACCUMULATOR, accumulator, indices, lookup, select, substitute
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.passes.bias import adding, bias_of

POINTWISE = Pass("decompose-pointwise", "Turn 1×1 convolutions into matmuls")
TRANSPOSED = Pass("decompose-transposed", "Turn transposed convolutions into a matmul and a gather")


@POINTWISE.rewrite(Conv)
def pointwise(op: Conv) -> Tensor | None:
    if op.transposed or op.groups > 1 or product(op.window) != 1 or any(op.padding):
        return None
    x = op.input
    for axis, stride in enumerate(op.stride, 1):
        x = build.narrow(x, axis, 0, op.type.shape[axis], stride)
    weight = build.reshape(op.weight, op.weight.shape[-2:])
    return Matmul(lhs=x, rhs=weight, epilogue=op.epilogue, types=op.types).emit()


def _as_blocks(op: Conv, spread: Conv) -> Tensor | None:
    """Handles windows that tile the result, where each product is an output and only its place
    changes.
    """
    spatial, sizes = len(op.stride), zip(op.input.shape[1:-1], op.stride)
    tiles = op.window == op.stride and op.type.shape[1:-1] == tuple(a * b for a, b in sizes)
    is_plain = not any(op.padding) and set(op.dilation) == {1} and op.input.dtype.is_float
    if not (tiles and is_plain) or (bias := bias_of(op)) is None:
        return None
    finished = spread.finishing_with(adding(np.tile(bias, math.prod(op.stride)), op))
    shape = (*op.input.shape[:-1], *op.stride, op.type.shape[-1])
    products = build.reshape(pointwise(finished) or finished.emit(), shape)
    paired = [x for axis in range(1, spatial + 1) for x in (axis, axis + spatial)]
    return build.reshape(build.transpose(products, (0, *paired, len(shape) - 1)), op.type.shape)


@TRANSPOSED.rewrite(Conv)
def transposed(op: Conv) -> Tensor | None:
    """Multiplies each input pixel by every tap, then gathers the products for each output.

    No arithmetic is spent on the zeros between strided inputs.
    """
    if not op.transposed:
        return None
    spatial, groups = len(op.stride), op.groups
    inputs, outputs = op.weight.shape[-2], op.weight.shape[-1] // groups
    split = build.reshape(op.weight, (product(op.window), inputs, groups, outputs))
    columns = groups * product(op.window) * outputs
    weight = build.reshape(build.transpose(split, (1, 2, 0, 3)), (*[1] * spatial, inputs, columns))
    wide, pixels = accumulator_dtype(op.input.dtype), op.input.shape[:-1]
    spread = op.but(
        weight=weight,
        stride=(1,) * spatial,
        padding=(0,) * spatial,
        dilation=(1,) * spatial,
        transposed=False,
        epilogue=accumulator(wide),
        types=(TensorType((*pixels, columns), wide),),
    )
    if groups == 1 and (blocks := _as_blocks(op, spread)):
        return blocks
    grouping = [groups] * (groups > 1)
    products = build.reshape(
        pointwise(spread) or spread.emit(), (*pixels, *grouping, *op.window, outputs)
    )

    # Without dilation only every stride-th tap can land on a given output.
    steps = [stride if dilation == 1 else 1 for stride, dilation in zip(op.stride, op.dilation)]
    shape = (*op.type.shape[:-1], *grouping, *map(ceil_div, op.window, steps), outputs)
    batch, *at, channel = indices(shape)
    space, group, turns = at[:spatial], at[spatial:-spatial], at[-spatial:]
    sources, taps, lands = [], [], scalar.number(1, BOOL)
    for axis in range(spatial):
        position = space[axis] + op.padding[axis]
        taps.append(turns[axis] * steps[axis] + position % steps[axis])
        reach = position - taps[-1] * op.dilation[axis]
        sources.append(reach // op.stride[axis])
        lands &= (sources[-1] * op.stride[axis]).equals(reach)
    term = select(lands, lookup(products, [batch, *sources, *group, *taps, channel]), 0)
    axes = range(len(shape) - 1 - spatial, len(shape) - 1)
    (total,) = build.compute_all(shape, [], [term.reduce("sum")], axes, "conv_transpose")
    summed = scalar.read(build.reshape(total, op.type.shape))
    (value,) = substitute([op.epilogue], lambda node: summed if node.op == ACCUMULATOR else None)
    return build.compute(op.type.shape, value.to(op.type.dtype))
