"""What calibration has seen of a tensor, channel by channel, and the 8-bit steps that suit it."""

from dataclasses import dataclass

import numpy as np

_LEAST_SHARE = 1 / 64  # Of the widest channel's range. A quiet one may be louder on other data.


@dataclass(frozen=True, eq=False)
class Steps:
    """A value is `(q - zero) * sizes`, for q from 0 to 255."""

    sizes: np.ndarray
    zero: int


class Range:
    def __init__(self, channels: int) -> None:
        self.low, self.high, self._sums, self._squares = np.zeros((4, channels))
        self._count = 0

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, len(self.low)).astype(np.float32, copy=False)
        self.low = np.minimum(self.low, rows.min(0, initial=0))
        self.high = np.maximum(self.high, rows.max(0, initial=0))
        self._sums += rows.sum(0, np.float64)
        self._squares += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        self._count += len(rows)

    @property
    def is_known(self) -> bool:
        return bool(np.isfinite(self._squares).all() and self._squares.any())

    @property
    def means(self) -> np.ndarray:
        return self._sums / self._count

    @property
    def variances(self) -> np.ndarray:
        return np.maximum(self._squares / self._count - self.means**2, 0)

    @property
    def steps(self) -> Steps:
        """The weights take in the sizes, so a root shares out what the channels differ by."""
        reach = np.maximum(self.high, -self.low)
        shares = np.sqrt(np.maximum(reach / reach.max(), _LEAST_SHARE))
        low, high = (self.low / shares).min(), (self.high / shares).max()
        size = (high - low) / 255
        return Steps((size * shares).astype(np.float32), round(-low / size))
