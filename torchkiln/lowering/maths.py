"""Elementary functions as formulas of plain arithmetic, which vectorize.

IREE's own lose all accuracy on some inputs (sin and tan of large numbers, sinh and asinh of small
ones), and in f64 most do not link. These are within a few ulp, and f32 erf and tanh within 4e-7.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from torchkiln.common.dtypes import F32, F64, I32, I64, DType
from torchkiln.dialect.scalar import ROUND, Formula, Scalar, select, substitute
from torchkiln.lowering.range_reduction import reduce_angle

Functions = dict[str, Callable[..., Scalar | None]]

# Functions for where a result that is too small to be normal may be zero.
NORMAL_EXP, NORMAL_EXP2 = "normal_exp", "normal_exp2"

_LN2 = math.log(2)
# Constants in parts of few bits, so that a whole number times each leading part is exact.
_LN2_PARTS = {
    F32: (0.693359375, -2.1219444005469057e-4),
    F64: (0.6931471803691238, 1.9082149292705877e-10),
}

# Minimax fits. exp(r) for |r| ≤ ln(2)/2; then x · P(x²) / Q(x²), up to where it rounds to ±1.
_EXP_F32 = (1.0, 0.999999707, 0.499991492, 0.166676366, 0.0418979761, 0.00829030621)
_ERF_F32 = (
    3.92,
    (1.12837915, 0.190407051, 0.0527488143, 0.00376564555, 0.000284883873, 2.05008897e-06),
    (1.0, 0.502076596, 0.114109365, 0.014969274, 0.00116254338, 3.80917942e-05),
)
_TANH_F32 = (
    9.02,
    (0.999999979, 0.133797211, 0.00349403822, 2.05835389e-05, 1.33191457e-08),
    (1.0, 0.467130363, 0.0258710873, 0.000328309872, 7.76205096e-07),
)


def _format(x: Scalar) -> tuple[DType, int, int]:
    """Returns the integer type of a float's bits, its fraction bits and its exponent's bias."""
    return (I64, 52, 1023) if x.dtype is F64 else (I32, 23, 127)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    *lower, highest = coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(lower), x.like(highest))


def _series(x: Scalar, term: Callable[[int], float], f32_terms: int, f64_terms: int) -> Scalar:
    return _polynomial(
        x, [float(term(n)) for n in range(f64_terms if x.dtype is F64 else f32_terms)]
    )


def _with_sign_of(sign: Scalar, magnitude: Scalar) -> Scalar:
    return magnitude.apply("copysign", sign)


def _round(x: Scalar) -> Scalar:
    """Rounds to the nearest even.

    Baseline x86-64 has no instruction for it, and IREE no library call.
    """
    whole = 2.0 ** _format(x)[1]
    return select(abs(x) < whole, _with_sign_of(x, abs(x) + whole - whole), x)


def _floor(x: Scalar) -> Scalar:
    nearest = _round(x)
    return select(nearest > x, nearest - 1, nearest)


def _trunc(x: Scalar) -> Scalar:
    return _with_sign_of(x, _floor(abs(x)))


def _remainder(x: Scalar, y: Scalar) -> Scalar | None:
    if x.dtype is F32:
        return None  # IREE has fmodf.

    def halves(value: Scalar) -> tuple[Scalar, Scalar]:
        high = (value.bitcast(I64) & -(1 << 27)).bitcast(F64)
        return high, value - high

    rest = abs(x)
    for _ in range(3):  # Each turn takes 52 bits off the quotient. The partial products are exact.
        for count, step in itertools.product(halves(_floor(rest / abs(y))), halves(abs(y))):
            rest -= count * step
    rest = select(rest < 0, rest + abs(y), rest)
    return select(abs(x) < abs(y), x, _with_sign_of(x, rest))


def _reduced_exponential(x: Scalar, n: Scalar, base_two: bool, factor: float) -> Scalar:
    """Returns `factor` times the power over 2ⁿ."""
    high, low = _LN2_PARTS[x.dtype]
    r = (x - n) * _LN2 if base_two else x - n * high - n * low
    terms = _EXP_F32 if x.dtype is F32 else [1 / math.factorial(k) for k in range(14)]
    return _polynomial(r, [factor * term for term in terms])


def _exponential(x: Scalar, base_two: bool = False) -> Scalar:
    integers, bits, bias = _format(x)
    unit = 1 if base_two else _LN2
    least = -(bias + bits + 1) * unit
    clamped = x.max(least).min((bias + 1.25) * unit)
    # Adding this leaves n in the low bits. 2ⁿ comes as two factors, which are both normal.
    rounder = 1.5 * 2**bits + 2 * bias
    shifted = clamped * (1 / unit) + rounder
    exponents = shifted.bitcast(integers)
    first, second = (
        (y << bits).bitcast(x.dtype) for y in (exponents >> 1, exponents - (exponents >> 1))
    )
    # An exact zero, since some processors take long over a product that underflows.
    second = select(x > least, second, 0)
    return _reduced_exponential(clamped, shifted - rounder, base_two, 1) * first * second


def _normal_exponential(x: Scalar) -> Scalar:
    """Computes the exponential in fewer steps.

    A result that is too small to be normal becomes zero.
    """
    integers, bits, bias = _format(x)
    clamped = x.max((1 - bias) * _LN2).min((bias + 1.25) * _LN2)
    # Adding this leaves the exponent of 2ⁿ⁻¹ in the low bits. Unlike 2ⁿ, it cannot overflow early.
    rounder = 1.5 * 2**bits + bias - 1
    shifted = clamped * (1 / _LN2) + rounder
    scale = (shifted.bitcast(integers) << bits).bitcast(x.dtype)
    return _reduced_exponential(clamped, shifted - rounder, False, 2) * scale


def _decay(x: Scalar) -> Scalar:
    """Computes exp in f32 for x ≤ 0, in fewer steps. It adds an error like that of rounding x."""
    bias = 127 + 25  # 2ⁿ⁺²⁵ is normal wherever the result is not zero.
    rounder = 1.5 * 2**23 + bias
    clamped = x.max(-bias * _LN2)
    shifted = clamped * (1 / _LN2) + rounder
    r = clamped - (shifted - rounder) * _LN2
    terms = [term * 2.0**-25 for term in _EXP_F32]
    return _polynomial(r, terms) * (shifted.bitcast(I32) << 23).bitcast(F32)


def bf16_bits(x: Scalar) -> Scalar:
    """Returns the bits of the nearest bf16 to an f32, in the low half of an i32."""
    bits = x.bitcast(I32)
    return select(x.is_nan(), 0x7FC0, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16)


def _by_exp2(x: Scalar, exp2: str = "exp2") -> Scalar | None:
    """Computes exp through exp2, corrected for the rounding of the exponent."""
    if x.dtype is not F32:
        return None
    high = x.like(1 / _LN2)
    exponent = x * high
    lost = x.apply("fma", 1 / _LN2 - high.detail, x.apply("fma", high, -exponent))
    return exponent.apply(exp2) * select(abs(x) < 200, lost, 0).apply("fma", _LN2, 1)


def _logarithm(x: Scalar, base: float = math.e) -> Scalar:
    integers, bits, bias = _format(x)
    tiny = x < 2.0 ** (1 - bias)
    # x = 2ⁿ · m, with m within a factor √2 of 1.
    raw = select(tiny, x * 2.0**bits, x).bitcast(integers) + int((2 - math.sqrt(2)) * 2**bits)
    n = ((raw >> bits) - select(tiny, raw.like(bias + bits), bias)).to(I32).to(x.dtype)
    m = ((raw & (2**bits - 1)) + ((bias << bits) - int((2 - math.sqrt(2)) * 2**bits))).bitcast(
        x.dtype
    )
    s = (m - 1) / (m + 1)
    finite = n * (_LN2 / math.log(base)) + s * _series(
        s * s, lambda k: 2 / (2 * k + 1), 5, 11
    ) / math.log(base)
    return select(
        (x > 0) & (x < math.inf), finite, select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    )


def _log1p(x: Scalar) -> Scalar:
    s = x / (x + 2)
    return select(
        abs(x) < 0.25, s * _series(s * s, lambda k: 2 / (2 * k + 1), 5, 11), _logarithm(x + 1)
    )


def _expm1(x: Scalar) -> Scalar:
    return select(
        abs(x) < 0.5, x * _series(x, lambda n: 1 / math.factorial(n + 1), 9, 15), x.apply("exp") - 1
    )


def _sines(x: Scalar, *quarter_turns: int) -> list[Scalar]:
    """Returns the sines of x plus each of so many right angles."""
    quadrant, r = reduce_angle(x)
    odd = r * _series(r * r, lambda k: (-1) ** k / math.factorial(2 * k + 1), 5, 9)
    even = _series(r * r, lambda k: (-1) ** k / math.factorial(2 * k), 6, 10)
    results = []
    for turned in (quadrant + turns for turns in quarter_turns):
        value = select((turned & 1).equals(0), odd, even)
        value = select((turned & 2).equals(0), value, -value)
        results.append(select(abs(x) < math.inf, value, math.nan))
    return results


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    large, small = abs(x).max(abs(y)), abs(x).min(abs(y))
    t = select(large.equals(0), 0, select(large.equals(small), 1, small / large))
    upper = t > math.sqrt(2) - 1
    t = select(upper, (t - 1) / (t + 1), t)
    angle = t * _series(t * t, lambda k: (-1) ** k / (2 * k + 1), 9, 21) + select(
        upper, t.like(math.pi / 4), 0
    )
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _with_sign_of(y, select(x.bitcast(_format(x)[0]) < 0, math.pi - angle, angle))


def _saturating(limit: float, top: Sequence[float], bottom: Sequence[float], x: Scalar) -> Scalar:
    square = x * x
    ratio = x * _polynomial(square, top) / _polynomial(square, bottom)
    return select(x > limit, 1, select(x < -limit, -1, ratio))


def _tanh(x: Scalar) -> Scalar:
    if x.dtype is F32:
        return _saturating(*_TANH_F32, x)
    t = _expm1(abs(x) * -2)
    return _with_sign_of(x, t / (t + 2))


def _erf_and_erfc(x: Scalar) -> tuple[Scalar, Scalar]:
    """Computes both by the power series near zero, and by the continued fraction in the tails."""
    a, levels = abs(x), 64 if x.dtype is F64 else 32
    bell = (-a * a).apply("exp") / math.sqrt(math.pi)
    near = (
        x * bell * 2 * _series(x * x * 2, lambda n: 1 / math.prod(range(1, 2 * n + 2, 2)), 14, 32)
    )
    tail = bell / functools.reduce(lambda rest, n: a + (n / 2) / rest, range(levels, 0, -1), a)
    is_near = a < (2.0 if x.dtype is F64 else 1.2)
    return select(is_near, near, _with_sign_of(x, 1 - tail)), select(
        is_near, 1 - near, select(x < 0, 2 - tail, tail)
    )


def _sinh(x: Scalar) -> Scalar:
    t, root = _expm1(abs(x)), (abs(x) * 0.5).apply("exp")
    return _with_sign_of(x, select(abs(x) < 20, (t + t / (t + 1)) * 0.5, root * 0.5 * root))


def _cosh(x: Scalar) -> Scalar:
    root = (abs(x) * 0.5).apply("exp")
    return root * 0.5 * root + 0.5 / (root * root)


def _asinh(x: Scalar) -> Scalar:
    a = abs(x)
    usual = _log1p(a + a * a / (1 + (a * a + 1).apply("sqrt")))
    return _with_sign_of(x, select(a > 1e9, _logarithm(a) + _LN2, usual))


def _acosh(x: Scalar) -> Scalar:
    usual = _log1p(x - 1 + ((x - 1) * (x + 1)).apply("sqrt"))
    return select(x < 1, math.nan, select(x > 1e9, _logarithm(x) + _LN2, usual))


def _power(wide: DType, base: Scalar, exponent: Scalar) -> Scalar:
    x, y = base.to(wide), exponent.to(wide)
    magnitude = (y * _logarithm(abs(x), 2)).apply("exp2").to(base.dtype)
    whole = exponent.apply("roundeven").equals(exponent)
    odd = whole & (exponent * 0.5).apply("roundeven").compare("ne", exponent * 0.5)
    signed = select(odd, _with_sign_of(base, magnitude), magnitude)
    one = exponent.equals(0) | base.equals(1) | (base.equals(-1) & abs(exponent).equals(math.inf))
    return select(one, 1, select((base < 0) & (base > -math.inf) & ~whole, math.nan, signed))


def _clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    x = select(x > low, x, low)
    return select(x < high, x, high)


def _cathetus(x: Scalar) -> Scalar:
    return ((1 - x) * (1 + x)).apply("sqrt")


# For any target.
_COMMON: Functions = {
    "acos": lambda x: _atan2(_cathetus(x), x),
    "acosh": _acosh,
    "asin": lambda x: _atan2(x, _cathetus(x)),
    "asinh": _asinh,
    "atan": lambda x: _atan2(x, x.like(1)),
    "atan2": _atan2,
    "atanh": lambda x: _with_sign_of(x, _log1p(abs(x) * 2 / (1 - abs(x))) * 0.5),
    "cos": lambda x: _sines(x, 1)[0],
    "cosh": _cosh,
    "erf": lambda x: _saturating(*_ERF_F32, x) if x.dtype is F32 else _erf_and_erfc(x)[0],
    "erfc": lambda x: _erf_and_erfc(x)[1],
    "expm1": _expm1,
    "log": _logarithm,
    "log1p": _log1p,
    "log2": lambda x: _logarithm(x, 2),
    "sin": lambda x: _sines(x, 0)[0],
    "sinh": _sinh,
    "tan": lambda x: operator.truediv(*_sines(x, 0, 1)),
    "tanh": _tanh,
}
# A GPU has exp in hardware, and may have no f64. Its driver may also reassociate
# sums, which would undo the rounding that `_round` and `_exponential` rely on.
FOR_GPU: Functions = _COMMON | {
    "exp2": lambda x: (x * _LN2).apply("exp"),
    ROUND: lambda x, low, high: _clamp(x, low, high).apply("roundeven").to(I32),
    "log10": lambda x: _logarithm(x, 10),
    "powf": lambda x, y: _power(x.dtype, x, y),
    NORMAL_EXP: lambda x: x.apply("exp"),
}
FOR_CPU: Functions = _COMMON | {
    ROUND: lambda x, low, high: (_clamp(x, low, high) + 1.5 * 2**23).bitcast(I32) - 0x4B400000,
    "arith.remf": _remainder,
    "ceil": lambda x: -_floor(-x),
    "floor": _floor,
    "roundeven": _round,
    "trunc": _trunc,
    "decay": _decay,
    "exp": _exponential,
    "exp2": lambda x: _exponential(x, base_two=True),
    "log10": lambda x: _logarithm(x.to(F64), 10).to(x.dtype),
    "powf": functools.partial(_power, F64),
    NORMAL_EXP: _normal_exponential,
}
# For our CUDA kernels, where an f32 exp2 is one instruction, and sums keep their order.
FOR_CUDA: Functions = FOR_GPU | {"exp": _by_exp2, "exp2": lambda x: None}
FOR_CUDA[NORMAL_EXP] = lambda x: _by_exp2(x, NORMAL_EXP2) if x.dtype is F32 else x.apply("exp")


def expand_all(functions: Functions, formula: Formula) -> Formula:
    def change(node: Scalar) -> Scalar | None:
        other = expand(functions, node, node.operands)
        return None if other is None else expand_all(functions, (other,))[0]

    return substitute(formula, change)


def expand(functions: Functions, node: Scalar, operands: Sequence[Scalar]) -> Scalar | None:
    function = functions.get(node.op.removeprefix("math."))
    return function(*operands) if function else None
