"""The range of one calibration input, without the rare values that would spoil it for the rest."""

import numpy as np

_OCTAVES, _LEAST_EXPONENT = 280, -150  # All of f32's.
_MOST_CLIPPED = 1e-3  # As a share of the values that are not zero.
_SPOILT_BY_ONE = 100  # Clipping a value is taken to cost as much as losing so many.


class InputRange:
    def __init__(self) -> None:
        self._counts, self._squares, self._peaks = np.zeros((3, _OCTAVES))
        self.low = self.high = 0.0
        self.clipped, self.is_finite = 0, True

    def count(self, values: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            sizes = np.abs(values.astype(np.float32)).ravel()
        self.is_finite &= bool(np.isfinite(sizes).all())
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        octaves = np.frexp(sizes)[1] - _LEAST_EXPONENT
        self._counts += np.bincount(octaves, minlength=_OCTAVES)
        self._squares += np.bincount(octaves, np.square(sizes, dtype=np.float64), _OCTAVES)
        np.maximum.at(self._peaks, octaves, sizes.astype(np.float64))

    def _best_limit(self) -> float:
        """Returns the magnitude that minimizes the relative error of rounding to 8 bits and of
        clipping.
        """
        seen = self._counts > 0
        if not seen.any():
            return 0.0
        kept, peaks = np.cumsum(self._counts[seen]), self._peaks[seen]
        clipped = 1 - kept / kept[-1]
        is_allowed = clipped <= _MOST_CLIPPED
        # The power of the ordinary values, which an outlier must not add to.
        power = (np.cumsum(self._squares[seen]) / kept)[is_allowed][0]
        errors = (2 * peaks / 255) ** 2 / 12 / power + _SPOILT_BY_ONE * clipped
        return float(peaks[np.where(is_allowed, errors, np.inf).argmin()])

    def admit(self, values: np.ndarray) -> np.ndarray:
        """Widens the range by values that were counted. Returns them with any outliers clipped."""
        wide, limit = values.astype(np.float32), self._best_limit()
        finite = np.isfinite(wide)
        if outliers := int(np.count_nonzero(finite & (np.abs(wide) > limit))):
            self.clipped += outliers
            values = np.where(finite, wide.clip(-limit, limit), wide).astype(values.dtype)
        self.low = min(self.low, max(float(wide.min(initial=0, where=finite)), -limit))
        self.high = max(self.high, min(float(wide.max(initial=0, where=finite)), limit))
        return values
