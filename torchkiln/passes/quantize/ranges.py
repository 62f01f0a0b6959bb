"""What calibration has seen of a tensor, channel by channel, and the 8-bit steps that suit it."""

from dataclasses import dataclass, field

import numpy as np

from torchkiln.passes.quantize.fitted_weights import FittedWeights

_LEAST_SHARE = 1 / 64  # Of the widest channel's range.
_BALANCE = 0.75  # At 1 each channel uses all of its steps, and the weights have the fewest.


@dataclass(frozen=True, eq=False)
class QuantizationParameters:
    """A value is `(q - zero) * sizes`, for q from 0 to 255."""

    sizes: np.ndarray
    zero: int


class ChannelRanges:
    def __init__(self, channels: int) -> None:
        self.low, self.high, self._sums, self._squares = np.zeros((4, channels))
        self._count = self._items = 0

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, len(self.low)).astype(np.float32, copy=False)
        self.low = np.minimum(self.low, rows.min(0, initial=0))
        self.high = np.maximum(self.high, rows.max(0, initial=0))
        self._sums += rows.sum(0, np.float64)
        self._squares += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        self._count += len(rows)
        self._items += len(values)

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
    def steps(self) -> QuantizationParameters:
        """The parameters that suit these ranges.

        Each channel has its own scale, which the weights take in.
        """
        reach = np.maximum(self.high, -self.low)
        # A quiet channel may be louder on other data, the more so the less has been seen.
        least = max(self._items**-0.5, _LEAST_SHARE)
        shares = np.maximum(reach / reach.max(), least) ** _BALANCE
        low, high = (self.low / shares).min(), (self.high / shares).max()
        size = (high - low) / 255
        return QuantizationParameters((size * shares).astype(np.float32), round(-low / size))


@dataclass
class Statistics:
    """All that calibration leaves for a build."""

    ranges: list[ChannelRanges] = field(default_factory=list)  # Of the inputs of `layers.numbered`.
    # By position, the finite range of each input of `main` that reaches one of those layers.
    bounds: dict[int, tuple[float, float]] = field(default_factory=dict)
    not_finite: set[int] = field(default_factory=set)  # Those that held a NaN or an infinity.
    fitted: list[FittedWeights] = field(default_factory=list)
