"""Formulas for what a CPU has no instruction for, so that it stays in vector registers.

The coefficients are minimax fits. In f32, exp is within 2 ulp, and erf and tanh within 4e-7.
"""

import functools
import math
from collections.abc import Callable, Sequence

from torchkiln.common.dtypes import BF16, F32, I16, I32, U16
from torchkiln.dialect.scalar import Scalar, select

# exp(r) = 1 + r + r² · P(r) for |r| ≤ ln(2)/2.
_EXP = (0.499999934, 0.166665205, 0.0416683899, 0.00836873634, 0.00138145575)
_LN2_HIGH = 0.693359375  # Few enough bits that n · _LN2_HIGH is exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.

# f(x) = x · P(x²) / Q(x²), up to the |x| where f rounds to ±1.
_ERF = (
    3.92,
    (1.12837915, 0.190407051, 0.0527488143, 0.00376564555, 0.000284883873, 2.05008897e-06),
    (1.0, 0.502076596, 0.114109365, 0.014969274, 0.00116254338, 3.80917942e-05),
)
_TANH = (
    9.02,
    (0.999999979, 0.133797211, 0.00349403822, 2.05835389e-05, 1.33191457e-08),
    (1.0, 0.467130363, 0.0258710873, 0.000328309872, 7.76205096e-07),
)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    *lower, highest = coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(lower), x.like(highest))


def _exp(x: Scalar) -> Scalar:
    clamped = x.max(-104.0).min(89.0)
    shifted = clamped * (1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    r = clamped - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    fraction = _polynomial(r, (1.0, 1.0, *_EXP))
    # 2ⁿ in two factors, since n can be past the exponent's range at both ends.
    exponent = shifted.bitcast(I32) - (0x4B400000 - 2 * 127)
    half = exponent >> 1
    return fraction * (half << 23).bitcast(F32) * ((exponent - half) << 23).bitcast(F32)


def _saturating(limit: float, top: Sequence[float], bottom: Sequence[float], x: Scalar) -> Scalar:
    square = x * x
    ratio = x * _polynomial(square, top) / _polynomial(square, bottom)
    return select(x > limit, 1, select(x < -limit, -1, ratio))


def _extremum(wins: str, left: Scalar, right: Scalar) -> Scalar:
    return select(left.is_nan(), left, select(left.compare(wins, right), left, right))


def _to_bf16(x: Scalar) -> Scalar:
    bits = x.bitcast(I32)
    nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return select(x.is_nan(), 0x7FC0, nearest_even).to(I16)


_F32_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "math.exp": _exp,
    "math.erf": functools.partial(_saturating, *_ERF),
    "math.tanh": functools.partial(_saturating, *_TANH),
}


def expansion(node: Scalar, operands: Sequence[Scalar]) -> Scalar | None:
    """Another formula for `node`, over its evaluated operands. bf16 is held as its bits."""
    if node.dtype is F32 and node.op in _F32_FUNCTIONS:
        return _F32_FUNCTIONS[node.op](*operands)
    if node.op in ("arith.maximumf", "arith.minimumf"):
        return _extremum("gt" if "max" in node.op else "lt", *operands)
    if node.op == "arith.extf" and operands[0].dtype is BF16:
        return (operands[0].reinterpreted(U16).to(I32) << 16).bitcast(F32)
    if node.op == "arith.truncf" and node.dtype is BF16:
        return _to_bf16(*operands).reinterpreted(BF16)
    return None
