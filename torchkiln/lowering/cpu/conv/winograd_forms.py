"""Winograd's filtering along one axis: `side` outputs are Aᵀ[(G taps) ⊙ (Bᵀ inputs)].

It multiplies polynomials by their values at 0, at pairs of opposite points, and at infinity.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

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
    def points(self) -> tuple[float, ...]:
        """One of each pair of opposite points."""
        return _POINTS[self.span]

    @property
    def weights(self) -> np.ndarray:
        """The matrix G, which transforms the taps."""
        if self.span == 1:
            return np.ones((1, 1))
        points = [0, *(sign * point for point in self.points for sign in (1, -1))]
        scales = [math.prod(p - q for q in points if q != p) for p in points]
        finite = np.vander(points, self.taps, increasing=True) / np.array(scales)[:, None]
        return np.vstack([finite, np.eye(self.taps)[-1]])

    def input(self, values: Sequence[Scalar]) -> list[Scalar]:
        """Applies Bᵀ. A pair of points shares the sums over the even and the odd inputs."""
        if self.span == 1:
            return list(values)
        points, pairs = self.points, []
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
            factors = [point**power for point in self.points] + [1] * len(ends)
            results.append(_weighted(factors, [*(differences if power % 2 else sums), *ends]))
        return results


@dataclass(frozen=True)
class IntegerForm(Form):
    """The same for three taps in integers, where it is exact. Each axis multiplies by `scale`.

    Along two axes, transformed 8-bit inputs and weights both fit in 16 bits. The sums may wrap
    around, which does no harm as long as the outputs are below `limit`.
    """

    SPANS: ClassVar = (4, 6)

    is_last: bool = False  # Whether its outputs are final, and so lose the scales of both axes.

    @property
    def points(self) -> tuple[float, ...]:
        return (1, 2) if self.span == 6 else (1,)

    @property
    def scale(self) -> int:
        return 24 if self.span == 6 else 2

    @property
    def _deferred(self) -> int:
        """The part of the scale at infinity that is left to the outputs, for the weights to fit."""
        return 4 if self.span == 6 else 1

    @property
    def _lost_bits(self) -> int:
        return 2 * ((self.scale & -self.scale).bit_length() - 1)

    @property
    def limit(self) -> int:
        return 1 << (31 - self._lost_bits)

    @property
    def weights(self) -> np.ndarray:
        scales = [*[self.scale] * (self.span - 1), self.scale // self._deferred]
        return np.rint(super().weights * np.array(scales)[:, None]).astype(np.int16)

    def output(self, values: Sequence[Scalar]) -> list[Scalar]:
        results = super().output([*values[:-1], values[-1] * self._deferred])
        if not self.is_last:
            return results
        # Modulo 2³², dividing by an odd number is multiplying by its inverse.
        inverse = pow(self.scale**2 >> self._lost_bits, -1, 1 << 32)
        return [(x * inverse) >> self._lost_bits for x in results]
