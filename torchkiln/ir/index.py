"""Index arithmetic that reads like Python and folds what is known at compile time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torchkiln.common.expressions import evaluate
from torchkiln.ir.builder import parse_type, scalar_constant, value_of
from torchkiln.ir.sizes import Size

PREDICATES = {"eq": 0, "ne": 1, "slt": 2, "sle": 3, "sgt": 4, "sge": 5, "ult": 6}


@dataclass(frozen=True, eq=False)
class RuntimeIndex:
    """An SSA value of type `index`. `//` and `%` are for operands that are not negative."""

    value: ir.Value

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _binary("addi", self, other)

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else _binary("muli", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else _binary("subi", self, other)

    def __rsub__(self, other: Index) -> Index:
        return _binary("subi", other, self)

    def __neg__(self) -> Index:
        return 0 - self

    def __floordiv__(self, other: Index) -> Index:
        return self if other == 1 else _binary("divui", self, _nonzero(other))

    def __rfloordiv__(self, other: Index) -> Index:
        return 0 if other == 0 else _binary("divui", other, _nonzero(self))

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else _binary("remui", self, _nonzero(other))

    def __rmod__(self, other: Index) -> Index:
        return 0 if other == 0 else _binary("remui", other, _nonzero(self))


Index = int | RuntimeIndex


def index_value(index: Index) -> ir.Value:
    if isinstance(index, RuntimeIndex):
        return index.value
    return scalar_constant(index, parse_type("index"))


def _binary(name: str, left: Index, right: Index) -> RuntimeIndex:
    operands = [index_value(left), index_value(right)]
    return RuntimeIndex(value_of(f"arith.{name}", operands, parse_type("index")))


def _nonzero(divisor: Index) -> Index:
    # An empty tensor must not trap.
    return maximum(divisor, 1)


def minimum(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return _binary("minsi", left, right)


def maximum(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return _binary("maxsi", left, right)


def xor(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return left ^ right
    return _binary("xori", left, right)


def compare(predicate: str, left: Index, right: Index) -> ir.Value:
    operands = [index_value(left), index_value(right)]
    return value_of("arith.cmpi", operands, parse_type("i1"), predicate=PREDICATES[predicate])


def to_index(integer: ir.Value) -> RuntimeIndex:
    return RuntimeIndex(value_of("arith.index_cast", [integer], parse_type("index")))


def to_integer(index: Index, type: str = "i64") -> ir.Value:
    if isinstance(index, int):
        return scalar_constant(index, parse_type(type))
    return value_of("arith.index_cast", [index.value], parse_type(type))


def unravel(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of `flat`."""
    coordinates = []
    for extent in reversed(extents[1:]):
        divisor = max(extent, 1) if isinstance(extent, int) else extent
        coordinates.append(flat % divisor)
        flat = flat // divisor
    return [flat, *reversed(coordinates)] if extents else []


def materialize(size: Size, symbol: Callable[[str], Index]) -> Index:
    """Compute a size from the values of its symbols."""
    if isinstance(size, int):
        return size
    functions = {
        "min": lambda *parts: functools.reduce(minimum, parts),
        "max": lambda *parts: functools.reduce(maximum, parts),
        # A dividend may be negative on the way to a size.
        "floordiv": lambda left, right: _binary("floordivsi", left, _nonzero(right)),
    }
    return evaluate(str(size), symbol, functions)
