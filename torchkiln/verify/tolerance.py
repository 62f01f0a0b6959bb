"""How far a result is from the expected one."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BY_NAME

# By the narrowest float type that the model computes in.
_TOLERANCES = {"bf16": 6e-2, "f16": 1e-2, "f32": 5e-4, "f64": 1e-9}
# A value that rounds to the other side of a step moves the layers after it by a few steps.
QUANTIZED_TOLERANCE = 0.2
# The same, between two builds of one quantized model.
ROUNDED_INPUTS_TOLERANCE = 0.1


def tolerance_for(dtypes: Iterable[str]) -> float:
    return max((_TOLERANCES[name] for name in dtypes if BY_NAME[name].is_float), default=0.0)


def error_of(actual: np.ndarray, expected: np.ndarray, quantized: bool = False) -> float:
    """The largest difference, relative to the expected element plus a typical one.

    A typical element is the 90th percentile, so that a few huge values cannot hide errors in the
    rest. Integers must be equal, unless they are `quantized` values. NaN and infinity must be
    in the same places.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "biu" and not (quantized and expected.dtype.itemsize == 1):
        return 0.0 if np.array_equal(actual, expected) else math.inf
    wide: Any = np.float64 if expected.dtype == np.float64 else np.float32
    ours, theirs = (
        actual.astype(wide, copy=False).ravel(),
        expected.astype(wide, copy=False).ravel(),
    )
    finite = np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite], theirs[finite]
    if not np.isfinite(ours).all():
        return math.inf
    if not theirs.size:
        return 0.0
    sizes = np.abs(theirs)
    typical = (
        float(np.percentile(sizes[:: sizes.size // 100_003 + 1], 90)) or float(sizes.max()) or 1.0
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.nanmax(np.abs(ours - theirs) / (sizes + wide(typical))))
