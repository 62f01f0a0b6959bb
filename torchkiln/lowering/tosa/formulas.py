"""A formula as elementwise TOSA ops on whole tensors."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from torchkiln.common.dtypes import BOOL, F32, I32, DType
from torchkiln.dialect import build
from torchkiln.dialect.scalar import (
    CONSTANT,
    INDEX,
    LOOKUP,
    READ,
    REDUCE,
    ROUND,
    SSA,
    Scalar,
    relation_of,
    select,
)
from torchkiln.ir.rewrite import NoMatch
from torchkiln.lowering.tosa import ops
from torchkiln.lowering.tosa.ops import Value, elementwise
from torchkiln.lowering.tosa.rescale import requantized

_DIRECT = {
    **{
        f"math.{name}": name
        for name in ("ceil", "cos", "erf", "exp", "floor", "log", "sin", "tanh")
    },
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "fi"},
    "math.absf": "abs",
    "math.powf": "pow",
    "arith.maximumf": "maximum",
    "arith.minimumf": "minimum",
    "arith.maxsi": "maximum",
    "arith.minsi": "minimum",
    "arith.divsi": "intdiv",
    "arith.shli": "logical_left_shift",
    "arith.select": "select",
}
_CASTS = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.extsi", "arith.trunci")


def _floor_divide(x: Scalar, y: Scalar) -> Scalar:
    return x / y - ((x % y).compare("ne", 0) & ((x < 0) ^ (y < 0))).to(x.dtype)


def _trunc(x: Scalar) -> Scalar:
    return select(x < 0, x.apply("ceil"), x.apply("floor"))


# In terms of other scalar ops.
_DERIVED: dict[str, Callable[..., Scalar]] = {
    "arith.negf": lambda x: x * -1,
    "arith.remsi": lambda x, y: x - x / y * y,
    "arith.floordivsi": _floor_divide,
    "math.trunc": _trunc,
    "math.expm1": lambda x: x.apply("exp") - 1,
    "math.log1p": lambda x: (x + 1).apply("log"),
    "math.log2": lambda x: x.apply("log") / math.log(2),
    "math.log10": lambda x: x.apply("log") / math.log(10),
    "math.exp2": lambda x: (x * math.log(2)).apply("exp"),
    "math.tan": lambda x: x.apply("sin") / x.apply("cos"),
}


def leaf(value: Value) -> Scalar:
    return Scalar(SSA, (), value.dtype, value)


class Translation:
    """Formulas over `shape`. `known` gives the nodes that the enclosing op computes."""

    def __init__(
        self, shape: Sequence[int], axes: Sequence[int] = (), known: Mapping[Scalar, Value] = {}
    ) -> None:
        self._shape, self._axes, self._values = tuple(shape), axes, dict(known)

    def __call__(self, node: Scalar) -> Value:
        if node not in self._values:
            self._values[node] = requantized(node, self) or self._translate(node)
        return self._values[node]

    def _translate(self, node: Scalar) -> Value:
        name = node.op
        if name in (SSA, READ):
            return node.detail if name == SSA else ops.fetch(node.detail)
        if name == CONSTANT:
            return ops.const(np.array(node.detail), node.dtype)
        if name == INDEX:
            return ops.const(
                np.arange(self._shape[node.detail]).reshape(-1, *[1] * (-1 - node.detail))
            )
        if name in _DERIVED:
            return self(_DERIVED[name](*node.operands))
        if name == LOOKUP:
            return self._look_up(node)
        operands = [self(operand) for operand in node.operands]
        if name in _DIRECT:
            return elementwise(_DIRECT[name], *operands)
        if relation := relation_of(node):
            return _compare(relation, *operands)
        if name in ("arith.andi", "arith.ori", "arith.xori"):
            return elementwise(
                f"{'logical' if node.dtype is BOOL else 'bitwise'}_{name[6:-1]}", *operands
            )
        if name == REDUCE:
            return self._reduce(node.detail, *operands)
        return _convert(node, *operands)

    def _reduce(self, kind: str, x: Value) -> Value:
        x = ops.broadcast(x, self._shape)
        if not x.dtype.is_float:
            x = ops.cast(x, I32)
        for axis in self._axes:
            x = ops.op(
                f"reduce_{kind}",
                [x],
                (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
                x.dtype,
                axis=ops.i32(axis),
            )
        return x

    def _look_up(self, node: Scalar) -> Value:
        table, flat = ops.fetch(node.detail), node.operands[0].like(0)
        for index, size in zip(node.operands, table.shape):
            flat = flat * size + index.min(size - 1).max(0)
        places = self(flat)
        count = math.prod(places.shape)
        operands = [
            ops.reshape(table, (1, math.prod(table.shape), 1)),
            ops.reshape(places, (1, count)),
        ]
        found = ops.reshape(ops.op("gather", operands, (1, count, 1), table.dtype), places.shape)
        inside = self(build.inside(node.operands, table.shape))
        always = inside.array is not None and inside.array.all()
        return found if always else self(select(leaf(inside), leaf(found), 0))


def _compare(relation: str, left: Value, right: Value) -> Value:
    if not left.dtype.is_float:
        left, right = ops.cast(left, I32), ops.cast(right, I32)
    if relation in ("eq", "ne"):
        equal = elementwise("equal", left, right, dtype=BOOL)
        return equal if relation == "eq" else elementwise("logical_not", equal)
    ordered = (left, right) if relation in ("gt", "ge") else (right, left)
    return elementwise(
        "greater" if relation in ("gt", "lt") else "greater_equal", *ordered, dtype=BOOL
    )


def _convert(node: Scalar, x: Value, *others: Value) -> Value:
    dtype: DType = node.dtype
    if node.op in _CASTS:
        return ops.cast(x, dtype)
    if node.op in ("arith.extui", "arith.uitofp"):
        wide = ops.cast(x, I32)
        masked = (
            wide
            if x.dtype is BOOL
            else elementwise("bitwise_and", wide, ops.const((1 << 8 * x.dtype.bytes) - 1))
        )
        return ops.cast(masked, dtype)
    if node.op == "arith.divf":
        return elementwise("mul", x, elementwise("reciprocal", *others))
    if node.op == "math.sqrt":
        return elementwise("reciprocal", elementwise("rsqrt", x))
    # TOSA's cast to an integer rounds to the nearest even.
    if node.op == ROUND:
        return ops.cast(
            elementwise("minimum", elementwise("maximum", x, others[0]), others[1]), I32
        )
    if node.op == "math.roundeven" and dtype is F32:
        return ops.cast(ops.cast(x, I32), F32)
    if node.op == "arith.fptosi":
        return ops.cast(Translation(x.shape)(_trunc(leaf(x))), dtype)
    raise NoMatch(f"TOSA has nothing for {node.op}")
