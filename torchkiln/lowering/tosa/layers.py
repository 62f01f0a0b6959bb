"""Convolution, matmul and pooling as TOSA's own, channels-last."""

import math
from collections.abc import Sequence

import numpy as np

from torchkiln.common.dtypes import I8, U8, DType
from torchkiln.dialect import Conv, Fused, Matmul, Pool, Windowed, build
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import ACCUMULATOR, READ, Scalar, walk
from torchkiln.ir.builder import scalar_type
from torchkiln.ir.constants import array_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.tosa import ops
from torchkiln.lowering.tosa.formulas import Translation
from torchkiln.lowering.tosa.ops import Value
from torchkiln.lowering.tosa.rescale import flip_sign

PASS = Pass("tosa-layers", "Lower convolution, matmul and pooling to TOSA")


def _finish(op: Fused, total: Value, biased: Scalar | None = None) -> Tensor:
    shape = ops.sizes_of(op.type.shape)
    nodes = (
        [biased]
        if biased is not None
        else [node for node in walk([op.epilogue]) if node.op == ACCUMULATOR]
    )
    translate = Translation(shape, known=dict.fromkeys(nodes, ops.reshape(total, shape)))
    return ops.deliver(ops.broadcast(translate(op.epilogue), shape), op.type)


def _bias(op: Fused, channels: int) -> tuple[Scalar | None, np.ndarray]:
    """Returns the sum of the accumulator and a constant vector, if nothing else reads the
    accumulator.
    """
    users = [
        node for node in walk([op.epilogue]) if any(x.op == ACCUMULATOR for x in node.operands)
    ]
    if (
        len(users) == 1
        and users[0].op in ("arith.addf", "arith.addi")
        and users[0].operands[1].op == READ
    ):
        array = array_of(users[0].operands[1].detail)
        if array is not None and array.size == array.shape[-1] == channels:
            return users[0], array.reshape(-1)
    return None, np.zeros(channels)


def _covered(op: Windowed, x: Value, window: Sequence[int]) -> tuple[Value, list[tuple[int, int]]]:
    """Returns the input and its padding, cut to end where the last window does, as TOSA wants."""
    geometry = zip(ops.sizes_of(op.type.shape[1:-1]), op.stride, window, op.dilation, op.padding)
    ends = [
        (count - 1) * stride + (taps - 1) * dilation + 1 - before
        for count, stride, taps, dilation, before in geometry
    ]
    kept = [min(size, max(end, 1)) for size, end in zip(x.shape[1:], ends)]
    padding = [(before, max(end - size, 0)) for before, end, size in zip(op.padding, ends, kept)]
    return ops.window(x, [0] * len(x.shape), (x.shape[0], *kept, x.shape[-1])), padding


def _planar(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], 1, *shape[1:]) if len(shape) == 3 else tuple(shape)


def _geometry(op: Windowed, padding: Sequence[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
    extra = len(op.stride) == 1
    flat = tuple(amount for pair in padding for amount in pair)
    return {
        "pad": (0, 0) * extra + flat,
        "stride": (1,) * extra + op.stride,
        "dilation": (1,) * extra + op.dilation,
    }


def _operand(tensor: Tensor, dtype: DType) -> Value:
    return (
        flip_sign(ops.fetch(tensor)) if tensor.dtype is U8 else ops.cast(ops.fetch(tensor), dtype)
    )


def _convolve(op: Conv) -> tuple[Value, Scalar | None]:
    *window, inputs, outputs = ops.sizes_of(op.weight.shape)
    wide = op.accumulator_dtype
    held = wide if wide.is_float else I8
    x, padding = _covered(op, _operand(op.input, held), window)
    x, shape = ops.reshape(x, _planar(x.shape)), _planar(ops.sizes_of(op.type.shape))
    biased, bias = _bias(op, outputs)
    if not wide.is_float:  # TOSA subtracts the zero point itself.
        bias = bias + op.fill * np.asarray(array_of(op.weight)).reshape(-1, outputs).sum(
            0, np.int64
        )
    zeros = [ops.const([op.fill - 128 * (op.input.dtype is U8)], held), ops.const([0], held)]
    settings = {"acc_type": scalar_type(wide), **_geometry(op, padding)}
    window, each = [1] * (len(window) == 1) + window, outputs // op.groups
    if op.groups > 1 and inputs == 1 and len(window) == 2:
        weight = _operand(build.reshape(op.weight, (*window, op.groups, each)), held)
        return ops.op(
            "depthwise_conv2d", [x, weight, ops.const(bias, wide), *zeros], shape, wide, **settings
        ), biased
    weights, parts = (
        build.move_axis(build.reshape(op.weight, (*window, inputs, outputs)), -1, 0),
        [],
    )
    for group in range(op.groups):
        piece = ops.window(x, [0] * (len(shape) - 1) + [group * inputs], (*x.shape[:-1], inputs))
        weight = _operand(build.narrow(weights, 0, group * each, each), held)
        operands = [piece, weight, ops.const(bias[group * each :][:each], wide), *zeros]
        parts.append(ops.op(f"conv{len(window)}d", operands, (*shape[:-1], each), wide, **settings))
    return ops.op("concat", parts, shape, wide, axis=ops.i32(len(shape) - 1)) if parts[
        1:
    ] else parts[0], biased


@PASS.rewrite(Conv)
def convolution(op: Conv) -> Tensor:
    return _finish(op, *_convolve(op))


@PASS.rewrite(Matmul)
def matmul(op: Matmul) -> Tensor:
    *batch, rows, columns = ops.sizes_of(op.type.shape)
    (depth,), wide, count = ops.sizes_of(op.lhs.shape[-1:]), op.accumulator_dtype, math.prod(batch)
    if op.rhs.rank == 2 and array_of(op.rhs) is not None and op.lhs.dtype in (I8, U8):
        # Only a convolution takes an int32 bias.
        image, weight = build.reshape(op.lhs, (count * rows, 1, depth)), build.with_rank(op.rhs, 3)
        type, fill = op.type.with_shape((count * rows, 1, columns)), 128 * (op.lhs.dtype is U8)
        conv = Conv(
            input=image,
            weight=weight,
            stride=(1,),
            padding=(0,),
            dilation=(1,),
            fill=fill,
            epilogue=op.epilogue,
            types=(type,),
        )
        return _finish(op, *_convolve(conv))
    if op.rhs.rank == 2:
        shapes = (1, count * rows, depth), (1, depth, columns)
        operands = [op.lhs, op.rhs]
    else:
        shapes = (count, rows, depth), (count, depth, columns)
        operands = [build.broadcast(x, (*batch, *x.shape[-2:])) for x in (op.lhs, op.rhs)]
    lhs, rhs = (
        ops.cast(ops.fetch(build.reshape(x, shape)), wide) for x, shape in zip(operands, shapes)
    )
    zero = ops.const([0], wide)
    return _finish(op, ops.op("matmul", [lhs, rhs, zero, zero], (*shapes[0][:2], columns), wide))


@PASS.rewrite(Pool)
def pool(op: Pool) -> Tensor | None:
    dtype, wide = op.input.dtype, accumulator_dtype(op.input.dtype)
    if (
        len(op.window) > 2
        or max(op.dilation) > 1
        or not (dtype.is_float or (op.kind == "max" and dtype.bytes == 1))
    ):
        return None
    x, padding = _covered(op, _operand(op.input, wide if dtype.is_float else I8), op.window)
    if op.kind == "sum":  # TOSA's average leaves padding out of the count.
        x, padding = ops.pad(x, [(0, 0), *padding, (0, 0)]), [(0, 0)] * len(padding)
    settings = {**_geometry(op, padding), "kernel": (1,) * (len(op.window) == 1) + op.window}
    del settings["dilation"]
    x, shape = ops.reshape(x, _planar(x.shape)), _planar(ops.sizes_of(op.type.shape))
    if op.kind == "max":
        peaks = ops.cast(ops.op("max_pool2d", [x], shape, x.dtype, **settings), wide)
        return _finish(
            op, ops.elementwise("add", peaks, ops.const(128, wide)) if dtype is U8 else peaks
        )
    zero = ops.const([0], wide)
    mean = ops.op(
        "avg_pool2d", [x, zero, zero], shape, wide, acc_type=scalar_type(wide), **settings
    )
    return _finish(op, ops.elementwise("mul", mean, ops.const(math.prod(op.window), wide)))
