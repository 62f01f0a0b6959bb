"""Folding the scales and shifts in an integer layer's epilogue, which would outweigh a shallow sum.

It reorders float arithmetic, which is harmless beside the rounding to 8 bits.
"""

from typing import NamedTuple

import numpy as np

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Conv, Matmul
from torchkiln.dialect.scalar import (
    ROUND,
    Scalar,
    known_values,
    read,
    relation_of,
    select,
    substitute,
)
from torchkiln.ir.constants import constant
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize.layers import input_of

PASS = Pass("fold-scales", "Fold the constants in each integer layer's epilogue")

_ZERO, _ONE = np.zeros(()), np.ones(())


class _Sum(NamedTuple):
    """Terms, each with its factor, and a shift. The whole is then held between `low` and `high`."""

    terms: tuple[tuple[Scalar, np.ndarray], ...]
    shift: np.ndarray = _ZERO
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    @property
    def is_clamped(self) -> bool:
        return self.low is not None or self.high is not None

    def mapped(self, factor: np.ndarray, shift: np.ndarray) -> "_Sum":
        """Returns the sum scaled and shifted. A clamped one needs a positive factor."""
        low, high = (None if x is None else x * factor + shift for x in (self.low, self.high))
        terms = tuple((term, own * factor) for term, own in self.terms)
        return _Sum(terms, self.shift * factor + shift, low, high)

    def formula(self) -> Scalar:
        total = _vector(self.shift) if self.shift.any() or not self.terms else None
        for term, factor in self.terms:
            if total is None or (factor == 1).all():
                total = term * _vector(factor) + (-0.0 if total is None else total)
            else:
                total = term.apply("fma", _vector(factor), total)
        assert total is not None
        for relation, bound in (("lt", self.low), ("gt", self.high)):
            if bound is not None:
                total = select(total.compare(relation, limit := _vector(bound)), limit, total)
        return total


def _vector(values: np.ndarray) -> Scalar:
    narrow = values.astype(np.float32)
    return read(constant(narrow.ravel() if narrow.shape[-1:] == (narrow.size,) else narrow))


def _known(node: Scalar) -> np.ndarray | None:
    """Returns a node's values, if it is a constant that varies at most by channel."""
    array = known_values(node)
    if array is None or array.size != (array.shape or (1,))[-1] or not np.isfinite(array).all():
        return None
    return array.astype(np.float64)


def _as_sum(node: Scalar, sums: dict[Scalar, _Sum]) -> _Sum:
    if node not in sums:
        known = _known(node)
        found = _folded(node, sums) if known is None else _Sum((), known)
        sums[node] = found or _Sum(((node, _ONE),))
    return sums[node]


def _folded(node: Scalar, sums: dict[Scalar, _Sum]) -> _Sum | None:
    if node.op == "arith.select":
        test, bound, value = node.operands
        limit, inner = _known(bound), _as_sum(value, sums)
        is_clamp = limit is not None and test.operands == (value, bound)
        if is_clamp and relation_of(test) == "lt" and not inner.is_clamped:
            return _Sum(inner.terms, inner.shift, limit)
        if is_clamp and relation_of(test) == "gt" and inner.high is None:
            return _Sum(inner.terms, inner.shift, inner.low, limit)
    if node.op not in ("arith.addf", "arith.subf", "arith.mulf"):
        return None
    left, right = (_as_sum(operand, sums) for operand in node.operands)
    if node.op == "arith.subf":
        return None if right.terms else left.mapped(_ONE, -right.shift)
    left, right = (right, left) if right.terms and not left.terms else (left, right)
    if node.op == "arith.mulf":
        is_plain = not right.terms and (not left.is_clamped or (right.shift > 0).all())
        return left.mapped(right.shift, _ZERO) if is_plain else None
    if not right.terms:
        return left.mapped(_ONE, right.shift)
    if left.is_clamped or right.is_clamped:
        return None
    return _Sum(left.terms + right.terms, left.shift + right.shift)


@PASS.rewrite(Matmul, Conv)
def fold(op: Matmul | Conv) -> Tensor | None:
    if input_of(op).dtype.is_float and op.type.dtype.is_float:
        return None
    sums: dict[Scalar, _Sum] = {}

    def simplified(node: Scalar) -> Scalar | None:
        if node.op == ROUND:
            value, low, high = node.operands
            inner, least = _as_sum(value, sums), _known(low)
            if inner.low is not None and least is not None and (inner.low <= least).all():
                inner = _Sum(inner.terms, inner.shift, None, inner.high)
            return inner.formula().round_within(low, high)
        found = _folded(node, sums) if node.dtype is F32 else None
        if found is None:
            return None
        sums[formula := found.formula()] = found
        return formula

    return op.but(epilogue=substitute([op.epilogue], simplified)[0]).emit()
