"""A reference interpreter for `kiln` ops, in NumPy, with f64 for every float."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.dialect import BlockMatmul, Conv, Map, Matmul, Op
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    CONSTANT,
    INDEX,
    LOOKUP,
    READ,
    REDUCE,
    ROUND,
    Scalar,
    relation_of,
    walk,
)

Arrays = Mapping[Any, np.ndarray]  # By what stands for each of the op's tensors.


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x if x.dtype == np.bool_ else x.view(f"u{x.itemsize}")


_PLAIN: dict[str, Callable[..., Any]] = {
    **{
        f"arith.{name}{kind}": function
        for kind in "fi"
        for name, function in (("add", np.add), ("sub", np.subtract), ("mul", np.multiply))
    },
    **dict.fromkeys(
        (f"arith.{x}" for x in ("extf", "truncf", "extsi", "trunci", "sitofp")), np.copy
    ),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), _unsigned),
    **{f"math.{name}": getattr(np, name) for name in ("exp", "log", "log1p", "sqrt", "tanh")},
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.select": np.where,
    "math.absf": np.abs,
    "math.erf": np.vectorize(math.erf, [float]),
    "math.fma": lambda x, y, z: x * y + z,
    ROUND: lambda x, low, high: np.rint(np.clip(x, low, high)),
}
_INEXACT = ("arith.sitofp", "math.erf", "math.tanh")
_LEAVES = (ACCUMULATOR, CONSTANT, INDEX, LOOKUP, READ, REDUCE)
_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}


def knows(formula: Sequence[Scalar]) -> bool:
    return all(x.op in _PLAIN or x.op in _LEAVES or relation_of(x) for x in walk(formula))


def results_of(op: Op, arrays: Arrays, shape: Sequence[int], nudge: float = 0) -> list[np.ndarray]:
    """Computes an op's results.

    `shape` is that of its formula. A `nudge` is a relative error for what f32 cannot hold.
    """
    if isinstance(op, Map):
        return _evaluate(op.body, arrays, shape, nudge, op.axes)
    assert isinstance(op, Conv | Matmul | BlockMatmul)
    if isinstance(op, Conv):
        image, weight = (arrays[x].astype(float) for x in (op.input, op.weight))
        accs = _convolved(op, image, weight, shape)
    elif isinstance(op, Matmul):
        accs = arrays[op.lhs].astype(float) @ arrays[op.rhs].astype(float)
    else:
        scales = arrays[op.rhs_scales].astype(float)
        pairs = arrays[op.rhs].reshape(*scales.shape, -1)
        weights = (np.concatenate([pairs & 15, pairs >> 4], -1) - 8.0) * scales[..., None]
        rows = arrays[op.lhs] * arrays[op.lhs_scales].astype(float).repeat(op.BLOCK, -1)
        accs = rows @ weights.reshape(len(weights), -1).T
    parts = np.split(accs, 1 if isinstance(op, Conv) else op.parts, -1)
    return _evaluate([op.epilogue], arrays, shape, nudge, (), parts)


def _convolved(op: Conv, x: np.ndarray, weight: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    *window, inputs, _ = weight.shape
    geometry = list(zip(shape[1:-1], op.stride, op.dilation))
    reaches = [size * stride + taps * gap for (size, stride, gap), taps in zip(geometry, window)]
    widths = [(at, max(n - at - size, 0)) for at, n, size in zip(op.padding, reaches, x.shape[1:])]
    x, accs = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=op.fill), np.zeros(shape)
    for tap in np.ndindex(*window):
        under = (slice(at * gap, at * gap + n * by, by) for at, (n, by, gap) in zip(tap, geometry))
        rows = x[:, *under].reshape(-1, op.groups, inputs).swapaxes(0, 1)
        products = rows @ weight[tap].reshape(inputs, op.groups, -1).swapaxes(0, 1)
        accs += products.swapaxes(0, 1).reshape(shape)
    return accs


def _looked_up(table: np.ndarray, at: Sequence[np.ndarray]) -> np.ndarray:
    inside = functools.reduce(np.logical_and, [(i >= 0) & (i < n) for i, n in zip(at, table.shape)])
    return np.where(inside, table[tuple(np.where(inside, i, 0) for i in at)], 0)


def _evaluate(
    formula: Sequence[Scalar],
    arrays: Arrays,
    shape: Sequence[int],
    nudge: float,
    axes: tuple[int, ...],
    accs: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    values: dict[Scalar, np.ndarray] = {}
    for node in walk(formula):
        operands = [values[operand] for operand in node.operands]
        if node.op in _PLAIN:
            value = _PLAIN[node.op](*operands)
            value = value * (1 + nudge) if node.op in _INEXACT else value
        elif relation := relation_of(node):
            value = getattr(operands[0], f"__{relation}__")(operands[1])
        elif node.op == REDUCE:
            whole = np.broadcast_to(operands[0], shape)
            value = _REDUCTIONS[node.detail](whole, axes, keepdims=True)
        elif node.op == INDEX:
            value = np.arange(shape[node.detail]).reshape(-1, *[1] * (-1 - node.detail))
        elif node.op == LOOKUP:
            value = _looked_up(arrays[node.detail], operands)
        elif node.op == CONSTANT:
            value = node.detail
        else:
            value = arrays[node.detail] if node.op == READ else accs[node.detail]
        dtype = np.float64 if node.dtype.is_float else node.dtype.numpy
        values[node] = np.asarray(value).astype(dtype, copy=False)
    return [values[root] for root in formula]
