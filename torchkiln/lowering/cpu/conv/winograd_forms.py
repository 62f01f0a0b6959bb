"""Winograd's filtering along one axis: `side` outputs are Aᵀ[(G taps) ⊙ (Bᵀ inputs)].

It multiplies polynomials by their values at 0, at pairs of opposite points, and at infinity.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from torchkiln.dialect.scalar import Scalar

# By span, the eighths that amplify rounding least. Their powers are exact in f32.
_POINTS = {1: (), 4: (1.0,), 6: (0.75, 1.375), 8: (1.0, 0.5, 2.0)}
SPANS = (4, 6, 8)


def _weighted(factors: Iterable[float], values: Sequence[Scalar]) -> Scalar:
    """Returns a weighted sum. It starts with a factor of 1 if it can, so that the rest are FMAs."""
    terms = sorted(zip(map(float, factors), values), key=lambda term: term[0] != 1)
    return functools.reduce(Scalar.__add__, (value * factor for factor, value in terms))


@dataclass(frozen=True)
class Form:
    span: int  # Inputs under a tile, and products for it.
    taps: int

    @staticmethod
    def fitting(span: int, taps: int) -> "Form":
        return Form(span if taps > 1 else 1, taps)

    @property
    def side(self) -> int:
        return self.span - self.taps + 1

    @property
    def weights(self) -> np.ndarray:
        """The matrix G, which transforms the taps."""
        if self.span == 1:
            return np.ones((1, 1))
        points = [0, *(sign * point for point in _POINTS[self.span] for sign in (1, -1))]
        scales = [math.prod(p - q for q in points if q != p) for p in points]
        finite = np.vander(points, self.taps, increasing=True) / np.array(scales)[:, None]
        return np.vstack([finite, np.eye(self.taps)[-1]])

    def input(self, values: Sequence[Scalar]) -> list[Scalar]:
        """Applies Bᵀ. A pair of points shares the sums over the even and the odd inputs."""
        if self.span == 1:
            return list(values)
        points, pairs = _POINTS[self.span], []
        for point in points:
            others = polyfromroots([x * x for x in points if x != point])
            odd, even = _weighted(others, values[1:-1:2]), _weighted(others, values[2::2])
            pairs += [even + odd * point, even - odd * point]
        every = polyfromroots([x * x for x in points])
        return [_weighted(every, values[::2]), *pairs, _weighted(every, values[1::2])]

    def output(self, values: Sequence[Scalar]) -> list[Scalar]:
        """Applies Aᵀ."""
        if self.span == 1:
            return list(values)
        at_zero, *pairs, at_infinity = values
        sums = [left + right for left, right in zip(pairs[::2], pairs[1::2])]
        differences = [left - right for left, right in zip(pairs[::2], pairs[1::2])]
        results = []
        for power in range(self.side):
            ends = [at_zero] * (power == 0) + [at_infinity] * (power == self.side - 1)
            factors = [point**power for point in _POINTS[self.span]] + [1] * len(ends)
            results.append(_weighted(factors, [*(differences if power % 2 else sums), *ends]))
        return results
