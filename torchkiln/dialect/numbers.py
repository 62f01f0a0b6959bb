"""Python numbers that a model computes at run time, as formulas."""

import functools
from collections.abc import Callable
from typing import Any

from torchkiln.common.dtypes import I64, DType
from torchkiln.common.expressions import evaluate
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.sizes import Size, interpret, symbol
from torchkiln.ir.torch_ops import Computed


def _lift(value: Any) -> Scalar:
    return value if isinstance(value, Scalar) else scalar.size(value)


def _floor_divide(left: Scalar, right: Scalar) -> Scalar:
    return left // (right if right.dtype.is_float else scalar.select(right.equals(0), 1, right))


def size_formula(size: Size, leaf: Callable[[str], Scalar]) -> Scalar:
    """Builds a size as a formula. `leaf` gives the value of each symbol."""

    def lifted(operation: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Scalar]:
        return lambda *parts: functools.reduce(operation, map(_lift, parts))

    operations = {"floordiv": _floor_divide, "min": Scalar.min, "max": Scalar.max}
    return _lift(interpret(size, leaf, {name: lifted(x) for name, x in operations.items()}))


def formula_of(number: Computed, real: DType) -> Scalar:
    """Builds a Python number as a formula.

    It follows Python's arithmetic, with floats in `real`.
    """

    def leaf(name: str) -> Scalar:
        if name not in number.items:
            return scalar.size(symbol(name))
        value = scalar.read(build.reshape(number.items[name], ()))
        return value.to(real if value.dtype.is_float else I64)

    def mixed(operation: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Scalar]:
        def apply(*parts: Any) -> Scalar:
            values = list(map(_lift, parts))
            if any(value.dtype.is_float for value in values):
                values = [value.to(real) for value in values]
            return functools.reduce(operation, values)

        return apply

    def rounding(function: str) -> Callable[[Any], Scalar]:
        return lambda value: _lift(value).to(real).apply(function).to(I64)

    def comparing(relation: str) -> Callable[..., Scalar]:
        return mixed(lambda left, right: left.compare(relation, right))

    functions: dict[str, Callable[..., Any]] = {
        "add": mixed(Scalar.__add__),
        "sub": mixed(Scalar.__sub__),
        "mul": mixed(Scalar.__mul__),
        "floordiv": mixed(_floor_divide),
        "mod": mixed(lambda left, right: left - _floor_divide(left, right) * right),
        "max": mixed(Scalar.max),
        "min": mixed(Scalar.min),
        "all": mixed(Scalar.__and__),
        "any": mixed(Scalar.__or__),
        "truediv": lambda left, right: _lift(left).to(real) / _lift(right).to(real),
        "abs": abs,
        "float": lambda value: _lift(value).to(real),
        "sqrt": lambda value: _lift(value).to(real).apply("sqrt"),
        "round": rounding("roundeven"),
        **{name: rounding(name) for name in ("ceil", "floor", "trunc")},
        **{name: comparing(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    }
    return _lift(evaluate(number.text, leaf, functions))
