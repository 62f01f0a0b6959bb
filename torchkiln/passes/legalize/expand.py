"""Ops that a target has no kernel for, in terms of maps and plain matmuls."""

import math

import numpy as np

from torchkiln.common.dtypes import F32, I64
from torchkiln.dialect import (
    Attention,
    BlockMatmul,
    Conv,
    Distance,
    Fused,
    GroupedMatmul,
    Matmul,
    Pool,
    build,
    scalar,
)
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    Scalar,
    indices,
    lookup,
    read,
    select,
)
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize.int4_expansion import int4_product
from torchkiln.passes.quantize.weight_rows import with_accumulators
from torchkiln.passes.torch_to_kiln.sorts import bisected

PASS = Pass("expand-ops", "Express the other layers as maps and plain matmuls")
EPILOGUES = Pass("split-epilogues", "Move each epilogue into a map, for IREE to fuse again")
PRODUCTS = Pass("expand-products", "Express the convolutions and matmuls that are left as maps")
DECODE_ATTENTION = Pass(
    "expand-decode-attention", "Express attention for a single query as three maps"
)


def _filled(formula: Scalar, *totals: Tensor) -> Scalar:
    return with_accumulators(formula, lambda part: read(totals[part]))


def finished(op: Fused, *totals: Tensor) -> Tensor:
    shaped = (build.reshape(total, op.type.shape) for total in totals)
    return build.compute(op.type.shape, _filled(op.epilogue, *shaped).to(op.type.dtype))


def _finished_by_parts(op: Fused, totals: Tensor, parts: int) -> Tensor:
    columns = op.type.shape[-1]
    return finished(op, *(build.narrow(totals, -1, i * columns, columns) for i in range(parts)))


@PASS.rewrite(Pool)
def pool(op: Pool) -> Tensor:
    shape, axes, at = op.taps()
    wide = accumulator_dtype(op.input.dtype)
    padding = scalar.number(scalar.identity_of(op.kind, wide), wide)
    value = select(build.inside(at, op.input.shape), lookup(op.input, at).to(wide), padding)
    return finished(op, *build.compute_all(shape, [], [value.reduce(op.kind)], axes, "pool"))


def _pair(position: Scalar, count: Size) -> tuple[Scalar, Scalar]:
    """Returns the row and column of a position in the condensed upper triangle."""
    # Counted from the end, row r starts at r(r + 1)/2. The f32 root is off by one at most.
    back = position.like(count * (count - 1) // 2 - 1) - position
    row = (((back * 8 + 1).to(F32).apply("sqrt") - 1) * 0.5).to(I64)
    row = row + ((row + 1) * (row + 2) / 2 <= back).to(I64) - (row * (row + 1) / 2 > back).to(I64)
    return row.like(count - 2) - row, row.like(count - 1) - (back - row * (row + 1) / 2)


@PASS.rewrite(Distance)
def distance(op: Distance) -> Tensor:
    shape = (*op.type.shape, op.lhs.shape[-1])
    if op.condensed:
        position, feature = indices(shape)
        left, right = (lookup(op.lhs, [row, feature]) for row in _pair(position, op.lhs.shape[0]))
    else:
        left = read(build.reshape(op.lhs, (*op.lhs.shape[:-1], 1, shape[-1])))
        right = read(build.reshape(op.rhs, (*op.rhs.shape[:-2], 1, *op.rhs.shape[-2:])))
    total = op.term(left.widened(), right.widened()).reduce(op.reduction)
    total = total.max(0) if op.reduction == "max" else total
    return finished(op, *build.compute_all(shape, [], [total], [len(shape) - 1], "distance"))


def _attention_weights(op: Attention, products: Tensor) -> Tensor:
    scores = _filled(op.masked_scores, products)
    lowest = float(np.finfo(scores.dtype.numpy).min)  # A row of only -∞ then has no NaN.
    shifted = (scores - scores.reduce("max").max(lowest)).apply("exp")
    total = shifted.reduce("sum")
    total = total if op.nan_if_hidden else total.max(math.ulp(1))  # Only a hidden row is below 1.
    weights = (shifted / total).to(op.value.dtype)
    return build.compute_all(op.scores_shape, [weights], [], [op.type.rank - 1], "softmax")[0]


@PASS.rewrite(Attention)
def attention(op: Attention) -> Tensor:
    weights = _attention_weights(op, build.matmul(op.query, build.move_axis(op.key, -1, -2)))
    return finished(op, build.matmul(weights, op.value))


@DECODE_ATTENTION.rewrite(Attention)
def decode_attention(op: Attention) -> Tensor | None:
    """Expands attention for one query.

    Its scores are one row, so maps do better than the tiled kernel.
    """
    if op.query.shape[-2] != 1 or 0 in op.key.shape:
        return None

    def total(left: Tensor, right: Tensor, axis: int) -> Tensor:
        shape = build.broadcast_shapes(left.shape, right.shape)
        terms = read(left).widened() * read(right).widened()
        return build.compute_all(
            shape, [], [terms.reduce("sum")], [len(shape) + axis], "attention"
        )[0]

    weights = _attention_weights(op, build.reshape(total(op.query, op.key, -1), op.scores_shape))
    return finished(
        op,
        total(
            build.reshape(weights, (*op.scores_shape[:-2], op.scores_shape[-1], 1)), op.value, -2
        ),
    )


@PASS.rewrite(BlockMatmul)
def block_matmul(op: BlockMatmul) -> Tensor:
    blocks = (*op.lhs_scales.shape, op.BLOCK)
    steps = read(build.reshape(op.lhs_scales, (*blocks[:-1], 1)))
    x = build.compute(blocks, read(build.reshape(op.lhs, blocks)).to(F32) * steps, "dequantize")
    totals = int4_product(build.reshape(x, op.lhs.shape), op.rhs, op.rhs_scales)
    return _finished_by_parts(op, totals, op.parts)


@EPILOGUES.rewrite(Matmul, Conv)
def split(op: Matmul | Conv) -> Tensor | None:
    parts = op.parts if isinstance(op, Matmul) else 1
    if op.epilogue.op == ACCUMULATOR and parts == 1:
        return None
    wide, columns = op.accumulator_dtype, op.type.shape[-1]
    type = op.type.with_shape(build.replaced(op.type.shape, -1, columns * parts)).with_dtype(wide)
    bare = op.but(epilogue=scalar.accumulator(wide), types=(type,))
    totals = (bare.but(parts=1) if parts > 1 else bare).emit()
    return _finished_by_parts(op, totals, parts)


@PASS.rewrite(GroupedMatmul)
def grouped_matmul(op: GroupedMatmul) -> Tensor:
    (rows, columns), k_size = op.type.shape, op.lhs.shape[1]
    (row,) = indices((rows,))
    group = bisected(op.rhs.shape[0], lambda at: lookup(op.offsets, [at + 1]) > row)
    groups = build.along(build.copy(build.compute((rows,), group)), 0, 3)
    _, k, column = indices(shape := (rows, k_size, columns))
    weight = lookup(op.rhs, [read(groups), k, column])
    total = (read(build.along(op.lhs, 0, 3)).widened() * weight.widened()).reduce("sum")
    return finished(op, *build.compute_all(shape, [], [total], [1], "grouped_matmul"))


@PRODUCTS.rewrite(Matmul)
def empty_matmul(op: Matmul) -> Tensor | None:
    return _of_no_terms(op) if 0 in (*op.lhs.shape, *op.rhs.shape) else None


def _of_no_terms(op: Matmul | Conv) -> Tensor:
    value = with_accumulators(op.epilogue, lambda _: scalar.number(0, op.accumulator_dtype))
    return build.compute(op.type.shape, value.to(op.type.dtype))


@PRODUCTS.rewrite(Conv)
def convolution(op: Conv) -> Tensor:
    """Expands a convolution that no tiled kernel takes, as when its weight's shape is dynamic."""
    if 0 in (*op.input.shape, *op.weight.shape):
        return _of_no_terms(op)
    (*pixels, outputs), inputs, wide = op.type.shape, op.weight.shape[-2], op.accumulator_dtype
    shape = (*pixels, op.groups, *op.window, inputs, outputs // op.groups)
    batch, *at, channel, output = indices(shape)
    places, group, taps = at[: len(op.window)], at[len(op.window)], at[len(op.window) + 1 :]
    geometry = zip(places, taps, op.stride, op.dilation, op.padding)
    space = [out * stride + tap * gap - before for out, tap, stride, gap, before in geometry]
    position = [batch, *space, group * inputs + channel]
    pixel = build.lookup_or(op.input, position, scalar.number(op.fill, op.input.dtype))
    weight = lookup(op.weight, [*taps, channel, group * shape[-1] + output])
    total, axes = (
        (pixel.to(wide) * weight.to(wide)).reduce("sum"),
        range(len(pixels) + 1, len(shape) - 1),
    )
    return finished(op, *build.compute_all(shape, [], [total], axes, "conv"))
