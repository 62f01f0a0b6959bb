"""Matrix products and attention."""

import math
from typing import Any

from torchkiln.common.dtypes import BOOL, I64
from torchkiln.dialect import Attention, GroupedMatmul, build
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import Scalar, accumulator, indices, lookup, read, select
from torchkiln.ir.locations import current_line
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Shape
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import Number, element

PASS = Pass(
    "convert-matmul", "Turn matrix products and attention into kiln.matmul and kiln.attention"
)


def _product(result: Tensor, lhs: Tensor, rhs: Tensor, bias: Tensor | None) -> Tensor:
    def finish(total: Scalar) -> Scalar:
        return (total if bias is None else total + read(bias).to(total.dtype)).to(result.dtype)

    rhs = build.reshape(rhs, (*rhs.shape, 1)) if rhs.rank == 1 else rhs
    product = build.matmul(build.with_rank(lhs, max(lhs.rank, 2)), rhs, finish)
    return build.reshape(product, result.shape)


@PASS.rewrite("aten.matmul", "aten.mm", "aten.bmm")
def matmul(result: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    return _product(result, lhs, rhs, None)


@PASS.rewrite("aten.linear", "kiln.widening_linear")
def linear(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(result, x, build.move_axis(weight, 0, -1), bias)


@PASS.rewrite("aten.addmm")
def addmm(
    result: Tensor, bias: Tensor, lhs: Tensor, rhs: Tensor, beta: Number, alpha: Number
) -> Tensor:
    def finish(total: Scalar) -> Scalar:
        total = total * element(alpha, total.dtype)
        if beta != 0:  # With beta = 0, even a NaN in the bias is ignored.
            total = total + read(bias).to(total.dtype) * element(beta, total.dtype)
        return total.to(result.dtype)

    return build.matmul(lhs, rhs, finish)


@PASS.rewrite("transformers.grouped_mm_fallback", "aten._grouped_mm")
def grouped_matmul(
    result: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    ends: Tensor | None,
    bias: Tensor | None = None,
    *_: Any,
) -> Tensor:
    """Converts the product of a mixture of experts. Rows past the last group's end give zeros."""
    if ends is None or bias is not None or (lhs.rank, rhs.rank) != (2, 3):
        raise NoMatch("only groups of a matrix's rows are supported, with no bias")
    rows, groups = lhs.shape[0], rhs.shape[0]
    (at,) = indices(shape := (groups + 1,))
    start, end = (lookup(ends, [at + shift]).to(I64) for shift in (-1, 0))
    message = f"the offsets of grouped_mm{current_line()} must rise from 0, and stay in the input"
    build.check(shape, (at < groups) & ((end < start) | (end > rows)), message)
    offsets = build.compute(shape, select(at < groups, start.max(0).min(rows), rows))
    is_grouped = indices(result.shape)[0] < lookup(ends, [groups - 1]).to(I64)
    epilogue = select(is_grouped, accumulator(accumulator_dtype(lhs.dtype)), 0).to(result.dtype)
    return GroupedMatmul(
        lhs=lhs, rhs=rhs, offsets=offsets, epilogue=epilogue, types=(result.type,)
    ).emit()


def _for_each_head(x: Tensor, batch: Shape) -> Tensor:
    """Repeats shared key or value heads, as a view."""
    if x.rank > 2 and x.shape[-3] not in (1, batch[-1]):
        *leading, heads, length, features = x.shape
        spaced = build.reshape(x, (*leading, heads, 1, length, features))
        repeated = build.broadcast(spaced, (*leading, heads, batch[-1] // heads, length, features))
        x = build.reshape(repeated, (*leading, batch[-1], length, features))
    return build.broadcast(x, (*batch, *x.shape[-2:]))


@PASS.rewrite("aten.scaled_dot_product_attention")
def attention(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: Number | None,
    *_: Any,
) -> Tensor:
    if dropout or not isinstance(causal, bool):
        raise NoMatch("it has dropout, or is causal only for some sizes")
    total = accumulator(result.dtype.widened)
    if scale is not None:
        scores = total * element(scale, total.dtype)
    elif isinstance(features := query.shape[-1], int):
        scores = total * (1 / math.sqrt(max(features, 1)))
    else:
        scores = total / total.like(features).apply("sqrt")
    if mask is not None:
        masking = build.unbroadcast(read(mask))
        scores = (
            select(masking, scores, -math.inf)
            if mask.dtype is BOOL
            else scores + masking.to(total.dtype)
        )
    query, key, value = (_for_each_head(x, result.shape[:-2]) for x in (query, key, value))
    return Attention(
        query=query,
        key=key,
        value=value,
        causal=causal,
        scores=scores,
        epilogue=total.to(result.dtype),
        types=(result.type,),
    ).emit()
