"""What a size can be, by interval arithmetic on the ranges of its symbols."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torchkiln.common.expressions import Functions
from torchkiln.ir.program import current_program
from torchkiln.ir.sizes import Size, interpret


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @staticmethod
    def of(value: Range | float) -> Range:
        return value if isinstance(value, Range) else Range(value, value)

    def __add__(self, other: Range | float) -> Range:
        other = Range.of(other)
        return Range(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Range | float) -> Range:
        other = Range.of(other)
        corners = [
            a and b and a * b for a in (self.low, self.high) for b in (other.low, other.high)
        ]
        return Range(min(corners), max(corners))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Range:
        return self * -1

    def __sub__(self, other: Range | float) -> Range:
        return self + -Range.of(other)

    def __rsub__(self, other: float) -> Range:
        return -self + other


def _floor_divide(dividend: Range | float, divisor: Range | float) -> Range:
    top, bottom = Range.of(dividend), Range.of(divisor)
    if bottom.low < 0:
        return Range(-math.inf, math.inf)
    # Generated code divides by at least 1.
    divisors = [max(bottom.low, 1), min(max(bottom.high, 1), 1 << 63)]
    corners = [a if math.isinf(a) else a // b for a in (top.low, top.high) for b in divisors]
    return Range(min(corners), max(corners))


def _extremum(choose: Callable[..., float], *parts: Range | float) -> Range:
    ranges = [Range.of(part) for part in parts]
    return Range(choose(x.low for x in ranges), choose(x.high for x in ranges))


_FUNCTIONS: Functions = {
    "floordiv": _floor_divide,
    "min": partial(_extremum, min),
    "max": partial(_extremum, max),
}


def range_of(size: Size) -> Range:
    """Returns an interval that holds every value that the size can take, and perhaps more."""
    known = current_program().sizes.ranges

    def of_symbol(name: str) -> Range:
        low, high = known.get(name, (0, None))
        return Range(low, math.inf if high is None else high)

    return Range.of(interpret(size, of_symbol, _FUNCTIONS))
