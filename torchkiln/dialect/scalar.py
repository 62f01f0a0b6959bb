"""Formulas: what an op computes for one element, as a graph of scalar operations.

In the IR a formula is a region of `arith` and `math` ops. Its leaves are constants and the
scalar `kiln` ops named below. Fusing two ops is substituting one formula into another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir.dialects.arith import CmpFPredicate, CmpIPredicate

from torchkiln.common.dtypes import BOOL, F32, F64, I32, I64, DType
from torchkiln.ir.constants import array_of, uniform_value
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import SIZE

CONSTANT = "arith.constant"
READ = "kiln.read"  # A tensor's element at this position, broadcast as NumPy would.
LOOKUP = "kiln.lookup"  # A tensor's element at computed indices; zero if they are out of range.
INDEX = "kiln.index"  # This position along an axis, which is counted from the end.
ACCUMULATOR = "kiln.accumulator"  # What the enclosing op computed for this position.
REDUCE = "kiln.reduce"  # A value combined over the axes of the enclosing `kiln.map`.
ROUND = "kiln.round"  # A float clamped to two whole numbers, as the nearest even int32.
SSA = "ssa"  # Never in the IR: a value that a lowering has already built.

CHEAP = 8  # A `cost_of` that is small beside a load or a store.
REDUCTIONS = ("sum", "product", "max", "min")
_ORDERS = ("lt", "le", "gt", "ge")
# Only "not equal" holds for a NaN.
_FLOAT_PREDICATES = {x: int(CmpFPredicate[f"O{x.upper()}"]) for x in (*_ORDERS, "eq")}
_FLOAT_PREDICATES["ne"] = int(CmpFPredicate.UNE)
_SIGNED_PREDICATES, _UNSIGNED_PREDICATES = (
    {x: int(CmpIPredicate[sign + x if x in _ORDERS else x]) for x in _FLOAT_PREDICATES}
    for sign in "su"
)


@dataclass(frozen=True, eq=False)
class Scalar:
    op: str
    operands: tuple[Scalar, ...]
    dtype: DType
    detail: Any = None  # The constant, tensor, axis, size, predicate or kind of reduction.

    def __add__(self, other: Operand) -> Scalar:
        if self.dtype is BOOL:
            return self | other
        # -0.0 + 0.0 is 0.0, so among floats only -0.0 adds nothing.
        zero = -0.0 if self.dtype.is_float else 0
        return self if self._is_neutral(other, zero) else self._binary(other, "addf", "addi")

    def __sub__(self, other: Operand) -> Scalar:
        return self if self._is_neutral(other, 0) else self._binary(other, "subf", "subi")

    def __mul__(self, other: Operand) -> Scalar:
        return self if self._is_neutral(other, 1) else self._binary(other, "mulf", "muli")

    def __truediv__(self, other: Operand) -> Scalar:
        """Divides. Integers round toward zero, and their divisor must not be zero."""
        if self._is_neutral(other, 1):
            return self
        return self._binary(other, "divf", "divsi", "divui")

    def __floordiv__(self, other: Operand) -> Scalar:
        if self.dtype.is_float:
            return (self / other).apply("floor")
        return (
            self if self._is_neutral(other, 1) else self._binary(other, "", "floordivsi", "divui")
        )

    def __mod__(self, other: Operand) -> Scalar:
        """Returns the remainder with the dividend's sign, as in C."""
        return self._binary(other, "remf", "remsi", "remui")

    def __and__(self, other: Operand) -> Scalar:
        return self._binary(other, "", "andi")

    def __or__(self, other: Operand) -> Scalar:
        return self._binary(other, "", "ori")

    def __xor__(self, other: Operand) -> Scalar:
        return self._binary(other, "", "xori")

    def __lshift__(self, other: Operand) -> Scalar:
        return self._binary(other, "", "shli")

    def __rshift__(self, other: Operand) -> Scalar:
        return self._binary(other, "", "shrsi", "shrui")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Scalar:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Scalar:
        return self.like(other) / self

    def __rfloordiv__(self, other: Operand) -> Scalar:
        return self.like(other) // self

    def __neg__(self) -> Scalar:
        return Scalar("arith.negf", (self,), self.dtype) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Scalar:
        return self ^ (self.dtype.limits[1] if self.dtype.is_unsigned else -1)

    def __abs__(self) -> Scalar:
        if self.dtype.is_unsigned:
            return self
        return self.apply("absf") if self.dtype.is_float else self.max(-self)

    def __lt__(self, other: Operand) -> Scalar:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Scalar:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Scalar:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Scalar:
        return self.compare("ge", other)

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value at compile time")

    def equals(self, other: Operand) -> Scalar:
        return self.compare("eq", other)

    def is_nan(self) -> Scalar:
        return self.compare("ne", self)

    def compare(self, relation: str, other: Operand) -> Scalar:
        operands = (self, self.like(other))
        if self.dtype.is_float:
            return Scalar("arith.cmpf", operands, BOOL, _FLOAT_PREDICATES[relation])
        predicates = _UNSIGNED_PREDICATES if self.dtype.is_unsigned else _SIGNED_PREDICATES
        return Scalar("arith.cmpi", operands, BOOL, predicates[relation])

    def max(self, other: Operand) -> Scalar:
        """Returns the larger value, or NaN if either is NaN, as PyTorch does."""
        return self._extremum(other, "lt", "maximumf", "maxsi", "maxui")

    def min(self, other: Operand) -> Scalar:
        return self._extremum(other, "gt", "minimumf", "minsi", "minui")

    def apply(self, function: str, *others: Operand) -> Scalar:
        """Applies an op of the `math` dialect."""
        return Scalar(f"math.{function}", (self, *map(self.like, others)), self.dtype)

    def round_within(self, low: Operand, high: Operand) -> Scalar:
        return Scalar(ROUND, (self, self.like(low), self.like(high)), I32)

    def reduce(self, kind: str) -> Scalar:
        if self.dtype.is_unsigned:  # Regions are signless.
            return self.to(I64).reduce(kind).to(self.dtype)
        return Scalar(REDUCE, (self,), self.dtype, kind)

    def to(self, dtype: DType) -> Scalar:
        """Converts as PyTorch does."""
        source = self.dtype
        if source is dtype:
            return self
        if self.op == CONSTANT:
            return number(self.detail, dtype)
        if dtype is BOOL:
            return self.to(source.widened).compare("ne", 0)
        if F32 not in (source, dtype) and (source.widened is F32 or dtype.widened is F32):
            return self.to(F32).to(dtype)
        if source.is_float and dtype.is_float:
            conversion = "extf" if dtype.bytes > source.bytes else "truncf"
        elif dtype.is_float:
            conversion = "uitofp" if source.is_unsigned else "sitofp"
        elif source.is_float:
            if dtype.bytes < 4:  # Wrap around, as the CPU does.
                return self.to(I64).to(dtype)
            conversion = "fptosi"
        elif source.mlir == dtype.mlir:
            return self.reinterpreted(dtype)
        elif source is BOOL or dtype.bytes > source.bytes:
            conversion = "extui" if source.is_unsigned else "extsi"
        else:
            conversion = "trunci"
        return Scalar(f"arith.{conversion}", (self,), dtype)

    def widened(self) -> Scalar:
        return self.to(self.dtype.widened)

    def bitcast(self, dtype: DType) -> Scalar:
        return Scalar("arith.bitcast", (self,), dtype)

    def reinterpreted(self, dtype: DType) -> Scalar:
        """Returns the same value under a type that lowers alike, such as u8 for i8."""
        if self.op == CONSTANT and BOOL not in (self.dtype, dtype):
            return number(np.asarray(self.detail, self.dtype.numpy).view(dtype.numpy).item(), dtype)
        return replace(self, dtype=dtype)

    def like(self, other: Operand) -> Scalar:
        return other if isinstance(other, Scalar) else size(other).to(self.dtype)

    def _is_neutral(self, other: Operand, neutral: float) -> bool:
        known = other.detail if isinstance(other, Scalar) and other.op == CONSTANT else other
        if not isinstance(known, int | float):
            return False
        return known == neutral and math.copysign(1, known) == math.copysign(1, neutral)

    def _binary(self, other: Operand, floats: str, signed: str, unsigned: str = "") -> Scalar:
        integers = (unsigned or signed) if self.dtype.is_unsigned else signed
        name = floats if self.dtype.is_float else integers
        return Scalar(f"arith.{name}", (self, self.like(other)), self.dtype)

    def _extremum(self, other: Operand, loses: str, *names: str) -> Scalar:
        other = self.like(other)
        if self.dtype.is_float and other.op == CONSTANT and not math.isnan(other.detail):
            # One instruction on x86, where `maximumf` is five.
            return select(self.compare(loses, other), other, self)
        return self._binary(other, *names)


Operand = Scalar | Size | float
Formula = tuple[Scalar, ...]


def number(value: float, dtype: DType) -> Scalar:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            value = float(np.asarray(float(value)).astype(dtype.numpy))
    else:
        value = int(bool(value) if dtype is BOOL else value if math.isfinite(value) else 0)
        low, high = map(int, dtype.limits)
        value = (value - low) % (high - low + 1) + low
    return Scalar(CONSTANT, (), dtype, value)


def size(value: Size | float) -> Scalar:
    if isinstance(value, int | float):
        return number(value, F64 if isinstance(value, float) else I64)
    return Scalar(SIZE, (), I64, value)


def select(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    model = chosen if isinstance(chosen, Scalar) else otherwise
    assert isinstance(model, Scalar)
    operands = (condition, model.like(chosen), model.like(otherwise))
    if condition.op == CONSTANT:
        return operands[1 if condition.detail else 2]
    return Scalar("arith.select", operands, model.dtype)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + (-x).apply("exp"))


def relation_of(node: Scalar) -> str | None:
    """Returns the relation, such as `lt`, if `node` compares floats or signed integers."""
    predicates = {"arith.cmpf": _FLOAT_PREDICATES, "arith.cmpi": _SIGNED_PREDICATES}
    codes = predicates.get(node.op, {}).items()
    return next((relation for relation, code in codes if code == node.detail), None)


def read(tensor: Tensor) -> Scalar:
    if (value := uniform_value(tensor)) is not None:
        return number(value, tensor.dtype)
    return Scalar(READ, (), tensor.dtype, tensor)


def known_values(node: Scalar) -> np.ndarray | None:
    """Returns the values of a number or of a read of a constant, and None for anything else."""
    if node.op == READ:
        return array_of(node.detail)
    return np.asarray(node.detail) if node.op == CONSTANT else None


def lookup(tensor: Tensor, indices: Sequence[Operand]) -> Scalar:
    if 0 in tensor.shape:
        return number(0, tensor.dtype)
    positions = tuple(i.to(I64) if isinstance(i, Scalar) else size(i) for i in indices)
    return Scalar(LOOKUP, positions, tensor.dtype, tensor)


def indices(shape: Sequence[Size]) -> list[Scalar]:
    """Returns the position being computed, within a result of this shape."""
    return [
        number(0, I64) if extent == 1 else Scalar(INDEX, (), I64, axis - len(shape))
        for axis, extent in enumerate(shape)
    ]


def accumulator(dtype: DType, part: int = 0) -> Scalar:
    return Scalar(ACCUMULATOR, (), dtype, part)


def identity_of(kind: str, dtype: DType) -> float:
    return {"sum": 0, "product": 1, "max": dtype.limits[0], "min": dtype.limits[1]}[kind]


def combine(kind: str, left: Scalar, right: Scalar) -> Scalar:
    """Applies one step of a reduction."""
    steps = {"sum": Scalar.__add__, "product": Scalar.__mul__, "max": Scalar.max, "min": Scalar.min}
    return steps[kind](left, right)


def walk(
    roots: Iterable[Scalar], stop: Callable[[Scalar], bool] = lambda node: False
) -> Iterator[Scalar]:
    """Yields each node once, operands first. A node that `stop` accepts counts as a leaf."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(operand, False) for operand in reversed(node.operands)]


def substitute(roots: Sequence[Scalar], change: Callable[[Scalar], Scalar | None]) -> Formula:
    """Rebuilds formulas from the leaves up. `change` sees each node with its new operands."""
    new: dict[Scalar, Scalar] = {}
    for node in walk(roots):
        operands = tuple(new[operand] for operand in node.operands)
        rebuilt = node if operands == node.operands else replace(node, operands=operands)
        changed = change(rebuilt)
        new[node] = rebuilt if changed is None else changed
    return tuple(new[root] for root in roots)


def tensors_in(roots: Iterable[Scalar], *ops: str) -> list[Tensor]:
    """Returns the tensors that a formula reads or looks up, in order of first use."""
    kinds = ops or (READ, LOOKUP)
    return list(dict.fromkeys(node.detail for node in walk(roots) if node.op in kinds))


def is_reduction(node: Scalar, kind: str, term: Scalar) -> bool:
    return (node.op, node.detail, node.operands) == (REDUCE, kind, (term,))


def contains(roots: Iterable[Scalar], *ops: str) -> bool:
    return any(node.op in ops for node in walk(roots))


def cost_of(formula: Sequence[Scalar]) -> int:
    """Returns roughly how many instructions it takes."""
    leaves = (CONSTANT, READ, INDEX, ACCUMULATOR)
    slow = ("math.", "arith.div", "arith.rem", "arith.floordiv", LOOKUP, REDUCE)
    return sum(CHEAP + 1 if n.op.startswith(slow) else n.op not in leaves for n in walk(formula))
