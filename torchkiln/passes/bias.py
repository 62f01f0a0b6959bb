"""Recognizing an epilogue that only adds a constant bias."""

import numpy as np

from torchkiln.common.dtypes import F64
from torchkiln.dialect import Fused
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    Scalar,
    accumulator,
    known_values,
    read,
)
from torchkiln.ir.constants import constant


def _uncast(value: Scalar) -> Scalar:
    is_cast = value.op in ("arith.extf", "arith.truncf") and value.dtype is not F64
    return value.operands[0] if is_cast else value


def bias_of(op: Fused) -> np.ndarray | None:
    """Returns the bias as one f64 for each output channel, or None if the epilogue does more."""
    value, channels = _uncast(op.epilogue), op.type.shape[-1]
    if not isinstance(channels, int):
        return None
    if value.op == ACCUMULATOR:
        return np.zeros(channels)
    if value.op != "arith.addf" or value.operands[0].op != ACCUMULATOR:
        return None
    bias = known_values(_uncast(value.operands[1]))
    if bias is None or bias.size != (bias.shape or (1,))[-1]:
        return None
    return np.broadcast_to(bias.reshape(-1), channels).astype(np.float64)


def adding(bias: np.ndarray, op: Fused) -> Scalar:
    """Returns an epilogue for `op` that adds `bias`, kept at the accumulator's precision."""
    wide = op.type.dtype.widened
    return (accumulator(wide) + read(constant(bias.astype(wide.numpy)))).to(op.type.dtype)
