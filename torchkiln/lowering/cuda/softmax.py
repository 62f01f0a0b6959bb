"""A softmax over keys that come a step at a time, and the sum of values that it weighs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln.common.dtypes import F32
from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.lowering.cuda.multiplying import Totals
from torchkiln.lowering.cuda.vectors import SCALARS
from torchkiln.lowering.gpu.team import shuffled

# Finite, so that a score of -∞ weighs nothing even where all do.
_LOWEST_PEAK = float(np.finfo(np.float32).min)


def _larger(left: Scalar, right: Scalar) -> Scalar:
    """One instruction. It passes over a NaN, which the weights then carry."""
    return Scalar("arith.maxnumf", (left, right), F32)


def _over_quad(combine: Callable[[Scalar, Scalar], Scalar], value: Scalar) -> Scalar:
    for distance in (1, 2):
        value = SCALARS.now(value)
        value = combine(value, shuffled(value, "xor", distance, WARP))
    return SCALARS.now(value)


def _exp(x: Scalar) -> Scalar:
    return SCALARS.now((x * math.log2(math.e)).apply("exp2"))


@dataclass(frozen=True)
class OnlineSoftmax:
    """For each of a thread's rows: the largest score so far, and sums that are relative to it."""

    peaks: dict[int, Scalar]
    sums: dict[int, Scalar]  # Of this thread's weights alone, until finished.
    outputs: Totals

    @staticmethod
    def start(rows: int, columns: int) -> OnlineSoftmax:
        outputs = Totals.zeros(rows, columns, F32)
        peaks, sums = (dict.fromkeys(outputs.own_rows, number(x, F32)) for x in (_LOWEST_PEAK, 0))
        return OnlineSoftmax(peaks, sums, outputs)

    @property
    def values(self) -> list[Scalar]:
        return [*self.peaks.values(), *self.sums.values(), *self.outputs.values]

    def holding(self, values: Sequence[Scalar]) -> OnlineSoftmax:
        rows = len(self.peaks)
        peaks, sums = (dict(zip(self.peaks, values[start:])) for start in (0, rows))
        return OnlineSoftmax(peaks, sums, self.outputs.holding(values[2 * rows :]))

    def advanced(self, scores: Totals) -> tuple[OnlineSoftmax, Totals]:
        """Rescaled for these scores, and their weights, which the outputs are still to take in."""

        def row_of(totals: Totals, row: int) -> list[Scalar]:
            return [totals.at[row, column] for column in totals.own_columns]

        peaks = {
            row: _over_quad(_larger, functools.reduce(_larger, row_of(scores, row), old))
            for row, old in self.peaks.items()
        }
        scales = {row: _exp(old - peaks[row]) for row, old in self.peaks.items()}
        weights = scores.mapped(lambda row, _, score: _exp(score - peaks[row]))
        sums = {row: sum(row_of(weights, row), old * scales[row]) for row, old in self.sums.items()}
        outputs = self.outputs.mapped(lambda row, _, total: total * scales[row])
        return OnlineSoftmax(peaks, sums, outputs), weights

    def finished(self) -> OnlineSoftmax:
        sums = {row: _over_quad(Scalar.__add__, own) for row, own in self.sums.items()}
        # The peak weighs 1, so only a row with nothing to attend to sums to less.
        scales = {row: SCALARS.now(1 / total.max(1)) for row, total in sums.items()}
        return OnlineSoftmax(self.peaks, sums, self.outputs.mapped(lambda r, _, x: x * scales[r]))
