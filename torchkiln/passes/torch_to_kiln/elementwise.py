"""Elementwise operators, each as a formula. 16-bit floats compute in f32 and round once."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BOOL, F64, I32, I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.powers import power
from torchkiln.dialect.scalar import CONSTANT, Scalar, select, sigmoid
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import Argument, element, result_type, store, widened

PASS = Pass("convert-elementwise", "Turn elementwise torch ops into kiln.map")


def _spellings(name: str) -> list[str]:
    overloads = ("", ".Tensor", ".Scalar", ".Tensor_Tensor", ".Tensor_Scalar")
    return [f"aten.{name}{overload}" for overload in overloads] + [f"prims.{name}"]


def _math(function: str) -> Callable[..., Scalar]:
    return lambda x, *others: x.apply(function, *others)


def _rounding(function: str) -> Callable[[Scalar], Scalar]:
    return lambda x: x.apply(function) if x.dtype.is_float else x


def _sign(x: Scalar) -> Scalar:
    return x if x.dtype is BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _bits_of(x: Scalar) -> Scalar:
    return x.bitcast(I64 if x.dtype is F64 else I32)


def _signbit(x: Scalar) -> Scalar:
    return (_bits_of(x) if x.dtype.is_float else x) < 0


def _shift(shift: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    def apply(x: Scalar, count: Scalar) -> Scalar:
        last = 8 * x.dtype.bytes - 1
        inside = (count >= 0) & (count <= last)
        return select(inside, shift(x, count & last), shift(shift(x, x.like(last)), x.like(1)))

    return apply


def _hypot(x: Scalar, y: Scalar) -> Scalar:
    large, small = abs(x).max(abs(y)), abs(x).min(abs(y))
    ratio = select(large.equals(small), 1, small / large)
    infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return select(infinite, math.inf, large * (1 + ratio * ratio).apply("sqrt"))


def _softplus(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
    return select(x * beta > threshold, x, (x * beta).apply("exp").apply("log1p") / beta)


def _erfinv(x: Scalar) -> Scalar:
    """Computes Winitzki's estimate, which is within 0.2%, and refines it by Halley's method."""
    size = abs(x)
    logarithm = (-size).apply("log1p") + size.apply("log1p")
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    far = ((middle * middle - logarithm / 0.147).apply("sqrt") - middle).apply("sqrt")
    y = select(size < 0.1, size * (math.sqrt(math.pi) / 2), far)
    for _ in range(3 if x.dtype is F64 else 2):
        error = select(size < 0.5, y.apply("erf") - size, (1 - size) - y.apply("erfc"))
        y = y - error / ((-y * y).apply("exp") * (2 / math.sqrt(math.pi)) + y * error)
    return select(size.equals(1), math.inf, y).apply("copysign", x)


_MATH = "acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 log log10"
_ARITHMETIC: dict[str, Callable[..., Scalar]] = {
    **{name: _math(name) for name in f"{_MATH} log1p log2 sin sinh sqrt tan tanh".split()},
    **{name: _rounding(name) for name in ("ceil", "floor", "trunc")},
    "_neg_view": operator.neg,
    "abs": abs,
    "add": lambda x, y, alpha=None: x + (y if alpha is None else y * alpha),
    "angle": lambda x: select(x.is_nan(), x, select(x < 0, x.like(math.pi), 0)),
    "bitwise_and": operator.and_,
    "bitwise_left_shift": _shift(operator.lshift),
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "bitwise_right_shift": _shift(operator.rshift),
    "bitwise_xor": operator.xor,
    "elu": lambda x, alpha, scale, rate: (
        select(x > 0, x, (x * rate).apply("expm1") * alpha) * scale
    ),
    "erfinv": _erfinv,
    "fmax": lambda x, y: select(x.is_nan() | (y > x), y, x),
    "fmin": lambda x, y: select(x.is_nan() | (y < x), y, x),
    "hardtanh": lambda x, low, high: x.max(low).min(high),
    "hypot": _hypot,
    "leaky_relu": lambda x, slope: select(x > 0, x, x * slope),
    "maximum": Scalar.max,
    "minimum": Scalar.min,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": power,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: x.max(0),
    "round": _rounding("roundeven"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "rsub": lambda x, y, alpha: y - x * alpha,
    "sigmoid": sigmoid,
    "sign": _sign,
    "silu": lambda x: x / (1 + (-x).apply("exp")),
    "softplus": _softplus,
    "sub": lambda x, y, alpha=None: x - (y if alpha is None else y * alpha),
}
_ARITHMETIC["__lshift__"] = _ARITHMETIC["bitwise_left_shift"]
_ARITHMETIC["__rshift__"] = _ARITHMETIC["bitwise_right_shift"]

# These compute in their operands' common type, and give booleans.
_TESTS: dict[str, Callable[..., Scalar]] = {
    **{
        name: lambda x, y, name=name: x.compare(name, y)
        for name in ["eq", "ne", "lt", "le", "gt", "ge"]
    },
    "isfinite": lambda x: abs(x) < math.inf if x.dtype.is_float else scalar.number(1, BOOL),
    "isinf": lambda x: abs(x).equals(math.inf) if x.dtype.is_float else scalar.number(0, BOOL),
    "isnan": Scalar.is_nan,
    "logical_and": lambda x, y: x.to(BOOL) & y.to(BOOL),
    "logical_not": lambda x: ~x.to(BOOL),
    "logical_or": lambda x, y: x.to(BOOL) | y.to(BOOL),
    "logical_xor": lambda x, y: x.to(BOOL) ^ y.to(BOOL),
    "signbit": _signbit,
}


def _arithmetic_rewrite(formula: Callable[..., Scalar]) -> Callable[..., Tensor]:
    def rewrite(result: Tensor, *arguments: Argument) -> Tensor:
        return store(result, formula(*(widened(argument, result.dtype) for argument in arguments)))

    return rewrite


def _test_rewrite(formula: Callable[..., Scalar]) -> Callable[..., Tensor]:
    def rewrite(result: Tensor, *arguments: Argument) -> Tensor:
        common = result_type(*arguments)
        return store(result, formula(*(element(item, common).widened() for item in arguments)))

    return rewrite


for _table, _make_rewrite in ((_ARITHMETIC, _arithmetic_rewrite), (_TESTS, _test_rewrite)):
    for _name, _formula in _table.items():
        PASS.rewrite(*_spellings(_name))(_make_rewrite(_formula))


def _quotient_operands(result: Tensor, x: Argument, y: Argument) -> tuple[Scalar, Scalar, Scalar]:
    """Returns a dividend and a divisor that cannot make an integer division trap, and the true
    divisor.
    """
    dividend, divisor = widened(x, result.dtype), widened(y, result.dtype)
    if result.dtype.is_float or (divisor.op == CONSTANT and divisor.detail not in (0, -1)):
        return dividend, divisor, divisor
    zero = divisor.equals(0) if divisor.op != CONSTANT else scalar.number(not divisor.detail, BOOL)
    build.check(y.shape if isinstance(y, Tensor) else (), zero, "integer division by zero")
    if result.dtype.is_unsigned:
        return dividend, select(zero, 1, divisor), divisor
    negates = divisor.equals(-1)
    return select(negates, -dividend, dividend), select(zero | negates, 1, divisor), divisor


def _needs_floor(remainder: Scalar, divisor: Scalar) -> Scalar:
    return remainder.compare("ne", 0) & ((remainder < 0) ^ (divisor < 0))


@PASS.rewrite(*_spellings("div"), "aten.div.Tensor_mode", "aten.div.Scalar_mode")
def divide(result: Tensor, x: Argument, y: Argument, mode: str | None = None) -> Tensor:
    dividend, divisor, _ = _quotient_operands(result, x, y)
    if not result.dtype.is_float:
        return store(result, dividend // divisor if mode == "floor" else dividend / divisor)
    quotient = dividend / divisor
    if mode != "floor":
        return store(result, quotient.apply("trunc") if mode else quotient)
    # As Python does it: floor(1 / 0.1) is 10, but 1 // 0.1 is 9.
    remainder = dividend % divisor
    exact = (dividend - remainder) / divisor - _needs_floor(remainder, divisor).to(divisor.dtype)
    return store(result, select(divisor.equals(0), quotient, exact.apply("roundeven")))


@PASS.rewrite(*_spellings("fmod"))
def fmod(result: Tensor, x: Argument, y: Argument) -> Tensor:
    dividend, divisor, _ = _quotient_operands(result, x, y)
    return store(result, dividend % divisor)


@PASS.rewrite(*_spellings("remainder"), "aten.remainder.Scalar_Tensor")
def remainder(result: Tensor, x: Argument, y: Argument) -> Tensor:
    dividend, divisor, original = _quotient_operands(result, x, y)
    rest = dividend % divisor
    return store(result, select(_needs_floor(rest, original), rest + original, rest))


@PASS.rewrite("aten.clamp", "aten.clamp.Tensor")
def clamp(result: Tensor, x: Tensor, low: Argument | None, high: Argument | None) -> Tensor:
    value = widened(x, result.dtype)
    value = value if low is None else value.max(widened(low, result.dtype))
    return store(result, value if high is None else value.min(widened(high, result.dtype)))


@PASS.rewrite("aten.gelu")
def gelu(result: Tensor, x: Tensor, approximation: str) -> Tensor:
    value = widened(x, result.dtype)
    if approximation == "tanh":
        gate = ((value + value * value * value * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        gate = (value * math.sqrt(0.5)).apply("erf")
    return store(result, value * 0.5 * (gate + 1))


@PASS.rewrite("aten.where.self", "prims.where")
def where(result: Tensor, condition: Tensor, x: Argument, y: Argument) -> Tensor:
    chosen, otherwise = element(x, result.dtype), element(y, result.dtype)
    return store(result, select(element(condition, BOOL), chosen, otherwise))


@PASS.rewrite("aten._to_copy", "prims.convert_element_type")
def convert(result: Tensor, x: Argument, *_: Any) -> Tensor:
    return store(result, element(x, result.dtype))


@PASS.rewrite("aten.copy")
def overwrite(result: Tensor, _destination: Tensor, source: Argument, *_: Any) -> Tensor:
    return convert(result, source)


@PASS.rewrite("aten._assert_async", "aten._assert_async.msg", "aten._assert_scalar")
def assertion(_result: None, holds: Argument, message: str = "") -> list[Tensor]:
    shape = holds.shape if isinstance(holds, Tensor) else ()
    build.check(shape, ~element(holds, BOOL), f"an assertion failed: {message}".rstrip(": "))
    return []


@PASS.rewrite("aten.nextafter", "prims.nextafter")
def next_after(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if result.dtype.bytes < 4:
        raise NoMatch("it takes f32 or f64")
    start, goal = element(x, result.dtype), element(y, result.dtype)
    bits = _bits_of(start)
    moved = (bits + select((goal > start) ^ (start < 0), bits.like(1), -1)).bitcast(result.dtype)
    least = (_bits_of(goal) & int(bits.dtype.limits[0]) | 1).bitcast(result.dtype)
    moved = select(start.equals(goal), goal, select(start.equals(0), least, moved))
    return store(result, select(start.is_nan() | goal.is_nan(), math.nan, moved))


@PASS.rewrite("aten.frexp.Tensor", "prims.frexp")
def frexp(result: Tensor, x: Tensor) -> list[Tensor]:
    value = widened(x, result.dtype)
    format = np.finfo(value.dtype.numpy)
    is_tiny = abs(value) < float(format.smallest_normal)
    bits = _bits_of(select(is_tiny, value * 2.0**64, value))
    field = (2 * format.maxexp - 1) << format.nmant
    exponent = ((bits & field) >> format.nmant) - (format.maxexp - 2) - is_tiny.to(bits.dtype) * 64
    fraction = (bits & ~field | (format.maxexp - 2) << format.nmant).bitcast(value.dtype)
    is_usual = (abs(value) > 0) & (abs(value) < math.inf)
    return [
        store(result, select(is_usual, fraction, value)),
        build.compute(result.shape, select(is_usual, exponent, 0).to(I32)),
    ]
