"""Keeping a calibrated tensor in 8 bits from the op that makes it to all that read it."""

from collections.abc import Callable

import numpy as np
from torch_mlir import ir

from torchkiln.analysis.views import behind_views
from torchkiln.common.dtypes import F32, I32, U8
from torchkiln.dialect import Fused, Map, Op, Pool, Reshape, Transpose, build, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    LOOKUP,
    READ,
    Scalar,
    accumulator,
    read,
    substitute,
    tensors_in,
)
from torchkiln.ir.constants import constant
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import is_dead, replace_uses
from torchkiln.ir.tensor import Tensor, just_after
from torchkiln.passes.quantize.ranges import QuantizationParameters


def in_8_bits(x: Tensor, steps: QuantizationParameters) -> Tensor:
    memo = current_program().rewriter.memo
    if (key := ("steps", x)) not in memo:
        memo[key] = _rounded(x, 1 / steps.sizes, steps.zero)
    return memo[key]


def _rounded(x: Tensor, factors: np.ndarray, zero: int) -> Tensor:
    """Rounds to 8 bits as early as can be, so that it fuses into a layer.

    `factors` broadcast to `x`.
    """
    factors = factors.reshape((1,) * (x.rank - factors.ndim) + factors.shape)
    types = (x.type.with_dtype(U8),)
    op = producer(x, Transpose) or producer(x, Reshape) or producer(x, Pool)
    by_channel = factors.size == factors.shape[-1]
    with just_after(x):
        if isinstance(op, Transpose):
            early = _rounded(op.input, factors.transpose(build.inverse(op.order)), zero)
            return op.but(input=early, types=types).emit()
        if isinstance(op, Reshape) and by_channel and op.input.shape[-1:] == x.shape[-1:]:
            return op.but(input=_rounded(op.input, factors.ravel(), zero), types=types).emit()
        if isinstance(op, Pool) and op.kind == "max" and op.epilogue.op == ACCUMULATOR:
            early = _rounded(op.input, factors, zero)
            return op.but(input=early, epilogue=accumulator(I32).to(U8), types=types).emit()
        value = read(x).to(F32) * read(constant(factors)) + zero
        return build.compute(x.shape, value.round_within(0, 255).to(U8), "quantize")


def _formulas(op: Op | None) -> list[Scalar]:
    return [*op.body] if isinstance(op, Map) else [op.epilogue] if isinstance(op, Fused) else []


def _only_reads(op: Op | None, x: Tensor) -> bool:
    formulas = _formulas(op)
    if op is None or x not in tensors_in(formulas, READ) or x in tensors_in(formulas, LOOKUP):
        return False
    others = (getattr(op, name) for name in op.FIELDS if name not in ("body", "epilogue"))
    return not any(y == x or (isinstance(y, Scalar) and x in tensors_in([y])) for y in others)


def for_later_readers(
    x: Tensor, narrow: Tensor, steps: QuantizationParameters, layer: Op
) -> Callable[[Scalar], Scalar]:
    """Makes later readers of `x` read `narrow`, if that frees `x`.

    Returns the same change for `layer`'s epilogue. A norm can store both, and its result is the
    more sensitive, so only a layer's is given up.
    """
    live = (op for op in x.readers if op != layer.origin and _is_live(op))
    readers = [as_kind(op, Op) for op in live if op != narrow.op]
    if not producer(behind_views(x), Fused) or not all(
        op and _only_reads(op, x) and layer.origin.is_before_in_block(op.origin) for op in readers
    ):
        return lambda formula: formula
    value = (read(narrow).to(F32) - steps.zero) * read(constant(steps.sizes))

    def change(node: Scalar) -> Scalar | None:
        return value.to(node.dtype) if (node.op, node.detail) == (READ, x) else None

    for op in filter(None, readers):
        with ir.InsertionPoint(op.origin), op.origin.location:
            new = substitute(_formulas(op), change)
            changed = op.but(body=new) if isinstance(op, Map) else op.but(epilogue=new[0])
            for old, result in zip(op.results, changed.emit_all()):
                replace_uses(old, result)
    return lambda formula: substitute([formula], change)[0]


def _is_live(op: ir.Operation) -> bool:
    return not len(op.results) or not is_dead(op)
