"""A softmax over keys that come a step at a time, and the sum of values that it weighs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

from torchkiln.common.dtypes import F32
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.lowering.gpu.mma import Accumulators
from torchkiln.lowering.gpu.vectors import SCALARS
from torchkiln.lowering.kernels.softmax import LOWEST_PEAK

_Accumulators = TypeVar("_Accumulators", bound=Accumulators)
# The max or sum of a value for each row, over the threads that share those rows.
OverRows = Callable[[str, Sequence[Scalar]], list[Scalar]]


def larger(left: Scalar, right: Scalar) -> Scalar:
    """Returns the maximum in one instruction.

    It passes over a NaN, which the weights then carry.
    """
    return Scalar("arith.maxnumf", (left, right), F32)


@dataclass(frozen=True)
class OnlineSoftmax(Generic[_Accumulators]):
    """For each of a thread's rows: the largest score so far, and sums that are relative to it."""

    peaks: dict[int, Scalar]
    sums: dict[int, Scalar]  # Of this thread's weights alone, until finished.
    outputs: _Accumulators
    over_rows: OverRows
    exp: Callable[[Scalar], Scalar]

    @classmethod
    def start(
        cls, outputs: _Accumulators, over_rows: OverRows, exp: Callable[[Scalar], Scalar]
    ) -> Self:
        peaks, sums = (dict.fromkeys(outputs.own_rows, number(x, F32)) for x in (LOWEST_PEAK, 0))
        return cls(peaks, sums, outputs, over_rows, exp)

    @property
    def values(self) -> list[Scalar]:
        return [*self.peaks.values(), *self.sums.values(), *self.outputs.values]

    def holding(self, values: Sequence[Scalar]) -> Self:
        rows = len(self.peaks)
        peaks, sums = (dict(zip(self.peaks, values[start:])) for start in (0, rows))
        return replace(
            self, peaks=peaks, sums=sums, outputs=self.outputs.holding(values[2 * rows :])
        )

    def advanced(self, scores: _Accumulators) -> tuple[Self, _Accumulators]:
        """Returns the state rescaled for these scores, and their weights, which the outputs are
        to take in."""
        state, weights, scales = self.weighed(scores)
        return state.rescaled(scales), weights

    def weighed(self, scores: _Accumulators) -> tuple[Self, _Accumulators, list[Scalar]]:
        """Does the same, but returns each row's scale for the outputs and does not apply it."""

        def row_of(accs: Accumulators, row: int) -> list[Scalar]:
            return [accs.at[row, column] for column in accs.own_columns]

        own = [functools.reduce(larger, row_of(scores, row), x) for row, x in self.peaks.items()]
        peaks = dict(zip(self.peaks, self.over_rows("max", SCALARS.evaluate(own))))
        scales = {row: self.exp(old - peaks[row]) for row, old in self.peaks.items()}
        weights = scores.mapped(lambda row, _, score: self.exp(score - peaks[row]))
        sums = {row: sum(row_of(weights, row), old * scales[row]) for row, old in self.sums.items()}
        return replace(self, peaks=peaks, sums=sums), weights, list(scales.values())

    def rescaled(self, scales: Sequence[Scalar]) -> Self:
        of_row = dict(zip(self.peaks, scales))
        return replace(self, outputs=self.outputs.mapped(lambda row, _, x: x * of_row[row]))

    def finished(self, *, nan_if_hidden: bool) -> Self:
        sums = dict(zip(self.sums, self.over_rows("sum", list(self.sums.values()))))
        # The peak weighs 1, so only a row with nothing to attend to sums to less.
        scales = [SCALARS.now(1 / (x if nan_if_hidden else x.max(1))) for x in sums.values()]
        return replace(self, sums=sums).rescaled(scales)
