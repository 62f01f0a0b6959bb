"""Requantization without floats: a quantize of scaled integers becomes `tosa.rescale`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from torchkiln.common.dtypes import I8, I32
from torchkiln.dialect.scalar import CONSTANT, READ, ROUND, Scalar, relation_of
from torchkiln.ir.constants import array_of
from torchkiln.lowering.tosa import ops
from torchkiln.lowering.tosa.ops import Value, elementwise

_SUM_BITS = 8  # Extra precision for terms that are added before they are rounded.


@dataclass(frozen=True)
class _Scaled:
    """A sum of integers, each times a positive scale along the last axis, within bounds."""

    terms: tuple[tuple[Scalar, np.ndarray], ...]
    low: float = -np.inf
    high: float = np.inf


def _factor(node: Scalar) -> np.ndarray | None:
    if node.op not in (CONSTANT, READ):
        return None
    array = np.array(node.detail) if node.op == CONSTANT else array_of(node.detail)
    is_vector = array is not None and array.size == (array.shape or (1,))[-1] and (array > 0).all()
    return array.reshape(-1).astype(np.float64) if array is not None and is_vector else None


def _analyse(node: Scalar) -> _Scaled | None:
    if node.op == "arith.sitofp":
        return _Scaled(((node.operands[0], np.ones(1)),))
    if node.op == "arith.mulf" and (inner := _analyse(node.operands[0])):
        factor = _factor(node.operands[1])
        if factor is None or (factor.size > 1 and (inner.low, inner.high) != (-np.inf, np.inf)):
            return None
        return _Scaled(
            tuple((x, scale * factor) for x, scale in inner.terms),
            inner.low * factor[0],
            inner.high * factor[0],
        )
    if node.op == "arith.addf":
        left, right = map(_analyse, node.operands)
        if left and right and np.isinf([left.low, left.high, right.low, right.high]).all():
            return _Scaled(left.terms + right.terms)
    if node.op == "arith.select" and node.operands[1].op == CONSTANT:
        # As `Scalar.max` and `Scalar.min` spell a ReLU or a clamp.
        test, bound, value = node.operands
        if (
            test.op == "arith.cmpf"
            and test.operands == (value, bound)
            and (inner := _analyse(value))
        ):
            low, high = max(inner.low, bound.detail), min(inner.high, bound.detail)
            bounded = {"lt": replace(inner, low=low), "gt": replace(inner, high=high)}
            return bounded.get(relation_of(test) or "")
    return None


def _rescale(x: Value, scales: np.ndarray, zero: int = 0, narrows: bool = False) -> Value:
    fractions, exponents = np.frexp(scales)
    shifts = 31 - exponents
    multipliers = np.minimum(
        np.rint(fractions * 2.0 ** (31 - np.maximum(shifts - 62, 0))), 2**31 - 1
    )
    dtype = I8 if narrows else I32
    operands = [
        x,
        ops.const(multipliers, I32),
        ops.const(shifts.clip(2, 62), I8),
        ops.const([0], x.dtype),
        ops.const([zero], dtype),
    ]
    rounding = ir.Attribute.parse("#tosa.rounding_mode<SINGLE_ROUND>")
    flags = {
        "scale32": True,
        "per_channel": scales.size > 1,
        "input_unsigned": False,
        "output_unsigned": False,
    }
    return ops.op("rescale", operands, x.shape, dtype, rounding_mode=rounding, **flags)


def requantized(node: Scalar, translate: Callable[[Scalar], Value]) -> Value | None:
    """Returns the integer form of `int8(round(scaled integers) + zero)`, if `node` is one."""
    if node.op != "arith.trunci" or node.dtype.bytes != 1:
        return None
    rounded, zero = node.operands[0], 0
    if rounded.op == "arith.addi" and rounded.operands[1].op == CONSTANT:
        rounded, zero = rounded.operands[0], rounded.operands[1].detail
    if rounded.op != ROUND or any(bound.op != CONSTANT for bound in rounded.operands[1:]):
        return None
    if not (scaled := _analyse(rounded.operands[0])):
        return None
    low, high = (bound.detail + zero for bound in rounded.operands[1:])
    shift = 128 if high > 127 else 0  # uint8 is int8 with the top bit flipped.
    low, high = (
        max(low, np.rint(scaled.low) + zero) - shift,
        min(high, np.rint(scaled.high) + zero) - shift,
    )
    (first, scale), *others = scaled.terms
    total = translate(first)
    if others:
        total = _rescale(total, scale * 2**_SUM_BITS)
        for term, factor in others:
            total = elementwise("add", total, _rescale(translate(term), factor * 2**_SUM_BITS))
        scale = np.array([2.0**-_SUM_BITS])
    result = _rescale(total, scale, zero - shift, narrows=True)
    if (low, high) != (-128, 127):
        low_bound, high_bound = (
            ir.IntegerAttr.get(result.ssa.type.element_type, int(x)) for x in (low, high)
        )
        result = ops.op("clamp", [result], result.shape, I8, min_val=low_bound, max_val=high_bound)
    return flip_sign(result) if shift else result


def flip_sign(x: Value) -> Value:
    """Converts between uint8 and int8, each 128 from the other."""
    return elementwise("bitwise_xor", x, ops.const(-128, I8))
