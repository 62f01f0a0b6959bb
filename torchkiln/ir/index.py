"""Index arithmetic that reads like Python and folds what is known at compile time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith
from torch_mlir.dialects.arith import CmpIPredicate

from torchkiln.ir.builder import intrinsic, parse_type, scalar_constant
from torchkiln.ir.sizes import Size, interpret, largest_constant

MOST_IN_32_BITS = 2**31 - 1  # An index has no more in Metal's and Vulkan's kernels.


@dataclass(frozen=True, eq=False)
class RuntimeIndex:
    """An SSA value of type `index`. `//` and `%` are for operands that are not negative."""

    value: ir.Value

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _binary(arith.addi, self, other)

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else _binary(arith.muli, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else _binary(arith.subi, self, other)

    def __rsub__(self, other: Index) -> Index:
        return _binary(arith.subi, other, self)

    def __rshift__(self, other: Index) -> Index:
        return _binary(arith.shrui, self, other)

    def __rrshift__(self, other: Index) -> Index:
        return _binary(arith.shrui, other, self)

    def __neg__(self) -> Index:
        return 0 - self

    def __floordiv__(self, other: Index) -> Index:
        return self if other == 1 else _binary(arith.divui, self, _nonzero(other))

    def __rfloordiv__(self, other: Index) -> Index:
        return 0 if other == 0 else _binary(arith.divui, other, _nonzero(self))

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else _binary(arith.remui, self, _nonzero(other))

    def __rmod__(self, other: Index) -> Index:
        return 0 if other == 0 else _binary(arith.remui, other, _nonzero(self))


Index = int | RuntimeIndex


def index_value(index: Index) -> ir.Value:
    if isinstance(index, RuntimeIndex):
        return index.value
    return scalar_constant(index, parse_type("index"))


def _binary(build: Callable[..., ir.Value], left: Index, right: Index) -> RuntimeIndex:
    type = next((x.value.type for x in (left, right) if isinstance(x, RuntimeIndex)), None)
    operands = (
        x.value if isinstance(x, RuntimeIndex) else scalar_constant(x, type or parse_type("index"))
        for x in (left, right)
    )
    return RuntimeIndex(build(*operands))


def _nonzero(divisor: Index) -> Index:
    # An empty tensor must not trap.
    return maximum(divisor, 1)


def minimum(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return _binary(arith.minsi, left, right)


def maximum(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return _binary(arith.maxsi, left, right)


def xor(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return left ^ right
    return _binary(arith.xori, left, right)


def is_equal(left: Index, right: Index) -> ir.Value:
    return arith.cmpi(CmpIPredicate.eq, index_value(left), index_value(right))


def is_less(left: Index, right: Index) -> ir.Value:
    return arith.cmpi(CmpIPredicate.slt, index_value(left), index_value(right))


def if_else(condition: ir.Value, chosen: Index, otherwise: Index) -> Index:
    return RuntimeIndex(arith.select(condition, index_value(chosen), index_value(otherwise)))


def opaque(index: Index) -> Index:
    """Returns the same number, of which LLVM knows nothing."""
    bits = arith.bitcast(parse_type("f64"), to_integer(index))
    fenced = intrinsic("llvm.arithmetic.fence", [bits], bits.type).result
    return to_index(arith.bitcast(parse_type("i64"), fenced))


def to_index(integer: ir.Value) -> RuntimeIndex:
    return RuntimeIndex(arith.index_cast(parse_type("index"), integer))


def to_integer(index: Index, type: str = "i64") -> ir.Value:
    if isinstance(index, int):
        return scalar_constant(index, parse_type(type))
    return arith.index_cast(parse_type(type), index.value)


def unravel(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """Returns the row-major coordinates of `flat`."""
    coordinates = []
    for extent in reversed(extents[1:]):
        divisor = max(extent, 1) if isinstance(extent, int) else extent
        coordinates.append(flat % divisor)
        flat = flat // divisor
    return [flat, *reversed(coordinates)] if extents else []


def _signed_quotient(left: Index, right: Index) -> Index:
    """Divides with rounding down, since a dividend may be negative on the way to a size."""
    return _binary(arith.floordivsi, left, _nonzero(right))


def materialize(size: Size, symbol: Callable[[str], Index]) -> Index:
    """Computes a size from the values of its symbols."""
    if isinstance(size, int):
        return size
    functions: dict[str, Callable[..., Index]] = {
        "min": lambda *parts: functools.reduce(minimum, parts),
        "max": lambda *parts: functools.reduce(maximum, parts),
        "floordiv": _signed_quotient,
    }
    if largest_constant(size) <= MOST_IN_32_BITS:
        return interpret(size, symbol, functions)
    wide = interpret(size, lambda name: RuntimeIndex(to_integer(symbol(name))), functions)
    return to_index(wide.value)


def index_product(counts: Iterable[Index]) -> Index:
    return functools.reduce(operator.mul, counts, 1)
