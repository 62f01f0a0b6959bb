"""Attention that is written out as two matmuls and a softmax, as one `kiln.attention`."""

import math

from torchkiln.analysis.views import is_scattered_into
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Attention, Map, Matmul, Reshape, build, producer
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    CONSTANT,
    LOOKUP,
    READ,
    REDUCE,
    Scalar,
    contains,
    is_reduction,
    relation_of,
    substitute,
    tensors_in,
)
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Shape
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.fold.reshapes import rebatched_epilogue

PASS = Pass("fuse-attention", "Fuse a matmul, a softmax and a matmul into kiln.attention")

MOST_FEATURES = 256


def _behind_reshapes(tensor: Tensor) -> tuple[Tensor, bool]:
    """Returns the tensor behind any reshapes, and whether nothing else reads it or them."""
    is_alone = len(tensor.readers) == 1
    if (view := producer(tensor, Reshape)) and view.input.shape[-2:] == tensor.shape[-2:]:
        source, is_also_alone = _behind_reshapes(view.input)
        return source, is_alone and is_also_alone
    return tensor, is_alone


def _softmax_of(value: Scalar) -> tuple[Scalar, bool] | None:
    """Returns the scores under a softmax, and whether a row of only -∞ gives NaN."""
    if value.op == "arith.truncf":
        return _softmax_of(value.operands[0])
    if value.op == "arith.select":
        test, zero, value = value.operands
        found = _softmax_of(value)
        is_guard = (
            found is not None
            and relation_of(test) == "eq"
            and is_reduction(test.operands[0], "max", found[0])
            and (test.operands[1].detail, zero.op, zero.detail) == (-math.inf, CONSTANT, 0)
        )
        return (found[0], False) if found and is_guard else None
    if value.op not in ("arith.mulf", "arith.divf"):
        return None
    weight, total = value.operands
    if value.op == "arith.mulf":
        if total.op != "arith.divf" or (total.operands[0].op, total.operands[0].detail) != (
            CONSTANT,
            1,
        ):
            return None
        total = total.operands[1]
    if weight.op != "math.exp" or weight.operands[0].op != "arith.subf":
        return None
    scores, peak = weight.operands[0].operands
    is_softmax = is_reduction(total, "sum", weight) and is_reduction(peak, "max", scores)
    return (scores, True) if is_softmax and not contains([scores], REDUCE) else None


def _rebatched(tensor: Tensor, old: Shape, new: Shape) -> Tensor:
    """Reshapes a tensor that broadcasts to the batch axes `old`, so it does to those of `new`."""
    return build.reshape(
        build.broadcast(tensor, (*old[:-2], *tensor.shape[-2:])), (*new[:-2], *tensor.shape[-2:])
    )


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Takes off a factor that is cheaper to apply inside."""
    scaling = producer(tensor, Map)
    if scaling and len(scaling.body) == 1 and len(tensor.readers) == 1:
        (value,) = scaling.body
        if value.op in ("arith.mulf", "arith.divf"):
            x, factor = value.operands
            is_modest = factor.op == CONSTANT and 1e-3 < abs(factor.detail) < 1e3
            if is_modest and x.op == READ and x.detail.type == tensor.type:
                return x.detail, factor.detail if value.op == "arith.mulf" else 1 / factor.detail
    return tensor, 1


def _products_in(scores: Scalar, shape: Shape) -> tuple[Tensor, Matmul] | None:
    for tensor in tensors_in([scores], READ):
        source, is_alone = _behind_reshapes(tensor)
        if tensor.shape == shape and (first := producer(source, Matmul)) and first.parts == 1:
            if not is_alone or tensor in tensors_in([scores], LOOKUP):
                raise NoMatch("its scores have a second reader")
            return tensor, first
    return None


@PASS.rewrite(Matmul)
def fuse(last: Matmul) -> Tensor | None:
    weights, is_alone = _behind_reshapes(last.lhs)
    softmax = producer(weights, Map)
    if softmax is None or softmax.axes != (weights.rank - 1,) or last.parts > 1:
        return None
    shape, found = softmax.shape, _softmax_of(softmax.body[weights.position])
    if not found or not (products := _products_in(found[0], shape)):
        return None
    (scores, nan_if_hidden), (read, first) = found, products
    others = [last.rhs, *tensors_in([last.epilogue])]
    if not is_alone or len(softmax.types) > 1 or last.lhs in others:
        raise NoMatch("its weights have a second reader")
    sizes = (first.lhs.shape[-1], last.type.shape[-1])
    if not all(size in range(1, MOST_FEATURES + 1) for size in sizes):
        raise NoMatch(f"its head size is dynamic or above {MOST_FEATURES}")
    dtypes = {x.dtype for x in (first.lhs, first.rhs, weights, last.rhs)}
    if (
        len(dtypes) > 1
        or weights.dtype.widened is not F32
        or scores.dtype is not F32
        or first.cancels
    ):
        raise NoMatch("its operands are not all in f32, or all in one 16-bit type")
    if last.type.shape[:-1] != last.lhs.shape[:-1] or 0 in shape:
        raise NoMatch("several values share its weights, or it is empty")
    (query, scale), (key, more) = _unscaled(first.lhs), _unscaled(first.rhs)
    (product,) = substitute(
        [rebatched_epilogue(first, shape[:-2])],
        lambda x: x * (scale * more) if x.op == ACCUMULATOR else None,
    )
    (scores,) = substitute(
        [scores], lambda x: product if (x.op, x.detail) == (READ, read) else None
    )
    if any(map(is_scattered_into, [query, key, *tensors_in([scores])])):
        raise NoMatch("a scatter overwrites what it reads")
    fused = Attention(
        query=_rebatched(query, first.type.shape, shape),
        key=_rebatched(build.move_axis(key, -1, -2), first.type.shape, shape),
        value=_rebatched(last.rhs, last.type.shape, shape),
        nan_if_hidden=nan_if_hidden,
        scores=scores,
        epilogue=rebatched_epilogue(last, shape[:-2]),
        types=(last.type.with_shape((*shape[:-1], sizes[1])),),
    )
    return build.reshape(fused.emit(), last.type.shape)
