"""Deciding where a subnormal number may be flushed to zero."""

import math
from collections.abc import Sequence

import numpy as np

from torchkiln.common.dtypes import F64
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    CONSTANT,
    LOOKUP,
    READ,
    REDUCE,
    ROUND,
    Scalar,
    contains,
    known_values,
    walk,
)

# These make nothing large of a tiny operand, unless it is one of a product's terms.
_STEADY = {
    *(f"arith.{name}" for name in ("addf", "subf", "mulf", "negf", "maximumf", "minimumf")),
    *(f"arith.{name}" for name in ("select", "truncf", "extf", "sitofp", "uitofp", "fptosi")),
    *(f"math.{name}" for name in ("fma", "erf", "tanh", "absf")),
    *(ACCUMULATOR, CONSTANT, LOOKUP, READ, REDUCE, ROUND),
}
_LEAST_OFFSET = 1e-20
_MOST_GAIN = 1e12  # By which a formula may multiply the error of a flushed number.
_LEAST_NORMAL = np.finfo(np.float32).smallest_normal


def _is_offset(node: Scalar) -> bool:
    """Returns whether it adds a constant, as `1 + exp(x)` or `variance + epsilon` do, or is
    such a root.
    """
    if node.op in ("math.sqrt", "math.rsqrt"):
        return _is_offset(node.operands[0])
    terms = node.operands if node.op == "arith.addf" else [node]
    return any(x.op == CONSTANT and x.detail >= _LEAST_OFFSET for x in terms)


def is_absorbed(node: Scalar, formula: Sequence[Scalar]) -> bool:
    """Returns whether all that the formula does with `node` is to add a constant to it."""
    users = (x for x in walk(formula) if node in x.operands)
    return node not in formula and all(x.op == "arith.addf" and _is_offset(x) for x in users)


def _gain(node: Scalar, *, is_epilogue: bool) -> float:
    """Returns how much one multiplication can magnify the error of a flushed factor.

    One that continues the kernel's own product counts as part of it, as all in a prologue do.
    """
    factors = node.operands[:2]
    for values in (x for x in map(known_values, factors) if x is not None):
        sizes = np.abs(values.astype(np.float64))
        is_flushed = ((sizes > 0) & (sizes < _LEAST_NORMAL)).any()
        return math.inf if is_flushed else float(sizes.max(initial=1))
    return math.inf if is_epilogue and not contains(factors, ACCUMULATOR) else 1


def tolerates_flushing(formula: Sequence[Scalar]) -> bool:
    """Returns whether a kernel of products can compute it with subnormal numbers flushed to
    zero.
    """
    nodes = list(walk(formula))

    def is_clamp(test: Scalar) -> bool:
        users = (x for x in nodes if test in x.operands)
        return all(x.op == "arith.select" and {*x.operands[1:]} == {*test.operands} for x in users)

    def is_tolerant(node: Scalar) -> bool:
        if node.dtype is F64 or not any(x.dtype.is_float for x in node.operands):
            return node.dtype is not F64
        if node.op == "arith.cmpf":
            return is_clamp(node) or contains([node], ACCUMULATOR)
        if node.op in ("arith.divf", "math.sqrt", "math.rsqrt"):
            return _is_offset(node.operands[-1])
        return is_absorbed(node, formula) if node.op == "math.exp" else node.op in _STEADY

    products = (x for x in nodes if x.op in ("arith.mulf", "math.fma"))
    gains = (_gain(x, is_epilogue=contains(formula, ACCUMULATOR)) for x in products)
    return all(map(is_tolerant, nodes)) and math.prod(gains) <= _MOST_GAIN
