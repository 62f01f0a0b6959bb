"""The arithmetic of an online softmax, which sees a row's scores a block at a time.

It keeps the largest score so far, the peak, and sums that are relative to it. When the peak rises,
the earlier sums fade by the weight that the old peak has under the new one.
"""

import numpy as np

from torchkiln.dialect.scalar import Scalar, select

# The first peak. It is finite, so that a score of -∞ weighs nothing even where all scores are -∞.
LOWEST_PEAK = float(np.finfo(np.float32).min)


def raised_peak(peak: Scalar, score: Scalar) -> Scalar:
    """Returns the larger value.

    It passes over a NaN, which still spoils the sum through its weight.
    """
    return select(score > peak, score, peak)


def weight_under(peak: Scalar, score: Scalar) -> Scalar:
    return (score - peak).apply("decay")
