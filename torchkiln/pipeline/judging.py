"""Whether a result that differs from eager's is wrong, or only rounded another way."""

import math

import numpy as np

from torchkiln.verify.tolerance import error_of

# Where f64 settles a doubt, we may be this many times further from it than eager is.
_SLACK = 4


def is_rounding(ours: np.ndarray, eager: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
    """Whether eager itself is about as far from the f64 result."""
    if ours.shape == eager.shape == exact.shape and exact.dtype.kind in "biu":
        return int(np.sum(ours != exact)) <= _SLACK * int(np.sum(eager != exact))
    error = error_of(ours, exact)
    return math.isfinite(error) and error <= max(tolerance, _SLACK * error_of(eager, exact))
