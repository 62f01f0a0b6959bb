"""The one policy for whether two results agree. A compile's checks and `kiln check` share it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchkiln.common.dtypes import BY_NAME

# By the narrowest float type that the model computes in.
_TOLERANCES = {"bf16": 6e-2, "f16": 1e-2, "f32": 5e-4, "f64": 1e-9}
# A value that rounds to the other side of a step moves the layers after it by a few steps.
QUANTIZED_TOLERANCE = 0.2
# The same, between two builds of one quantized model.
ROUNDED_INPUTS_TOLERANCE = 0.1
# Where f64 settles a doubt, we may be this many times further from it than eager is.
_F64_SLACK = 4

# A lossy build is judged as a whole, by these limits.
MOST_LOSS = 0.7  # RMS error over an output's deviation. The error then has half of its variance.
MOST_CHANGED = 0.9  # Of an integer output. Near ties alone can reorder most of a ranking.
MOST_TIES = 0.01  # The share of one layer's integers that may round the other way.


class Verdict(NamedTuple):
    error: float
    passed: bool


def compare(
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: float,
    *,
    quantized: bool = False,
    lossy: bool = False,
    in_f64: Callable[[], np.ndarray | None] = lambda: None,
) -> Verdict:
    """Judges a result against the expected one.

    A `lossy` result may have any finite error. One that is past its limit still passes if
    `expected` is about as far from what `in_f64` returns, since both then only round differently.
    """
    error = error_of(actual, expected, quantized)
    if math.isfinite(error) and (lossy or error <= tolerance):
        return Verdict(error, True)
    exact = in_f64()
    return Verdict(error, exact is not None and is_rounding(actual, expected, exact, tolerance))


def all_agree(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerances: Sequence[float]
) -> bool:
    verdicts = map(compare, actual, expected, tolerances)
    return len(actual) == len(expected) and all(verdict.passed for verdict in verdicts)


def is_rounding(ours: np.ndarray, eager: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
    """Returns whether eager itself is about as far from the f64 result."""
    if ours.shape == eager.shape == exact.shape and exact.dtype.kind in "biu":
        return int(np.sum(ours != exact)) <= _F64_SLACK * int(np.sum(eager != exact))
    error = error_of(ours, exact)
    return math.isfinite(error) and error <= max(tolerance, _F64_SLACK * error_of(eager, exact))


def tolerance_for(dtypes: Iterable[str]) -> float:
    return max((_TOLERANCES[name] for name in dtypes if BY_NAME[name].is_float), default=0.0)


def tolerance_of_precision(precision: str | None) -> float:
    """TF32 has as many bits of mantissa as f16."""
    return _TOLERANCES["f16" if precision == "tf32" else precision] if precision else 0.0


def error_of(actual: np.ndarray, expected: np.ndarray, quantized: bool = False) -> float:
    """Returns the largest difference, relative to the expected element plus a typical one.

    A typical element is the 90th percentile, so that a few huge values cannot hide errors in the
    rest. Integers must be equal, unless they are `quantized` values. NaN and infinity must be in
    the same places.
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
