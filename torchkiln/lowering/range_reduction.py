"""Reducing an angle of any size to a quadrant and a remainder, by Payne and Hanek's method.

A float is an integer times a power of two, so only one window of the bits of 2/π matters: those
before it give whole turns, and those after it too little. All of it is integer arithmetic, which
a GPU's driver cannot reassociate.
"""

import itertools
import math

from torchkiln.common.dtypes import F64, I32, I64
from torchkiln.dialect.scalar import Scalar, number, select

_LIMB = 30  # Bits. Two products of limbs and a carry fit in an int64.
_MASK = (1 << _LIMB) - 1
_PRECISION = 1400  # Bits of 2/π after the point.


def _arctan_of_inverse(n: int) -> int:
    one = 1 << (_PRECISION + 64)
    return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(_PRECISION // 4))


# By Machin's formula.
_TWO_OVER_PI = (1 << (2 * _PRECISION + 65)) // (
    16 * _arctan_of_inverse(5) - 4 * _arctan_of_inverse(239)
)


def _window(shift: Scalar, most: int, least_exponent: int, count: int) -> list[Scalar]:
    """Returns `count` limbs of 2/π × 2^(least_exponent + shift) modulo 4, the highest first."""

    def limb(position: int) -> Scalar:
        after_point = least_exponent - 2 + _LIMB * (position + 1)
        return number(_TWO_OVER_PI >> max(_PRECISION - after_point, 0) & _MASK, I32)

    steps = [1 << k for k in reversed(range((most // _LIMB).bit_length()))]
    limbs = [limb(position) for position in range(count + 1 + most // _LIMB)]
    for step in steps:
        moves = shift >= step * _LIMB
        shift = select(moves, shift - step * _LIMB, shift)
        pairs = zip(limbs[: count + step], [*limbs[step:], *[None] * step])
        limbs = [near if far is None else select(moves, far, near) for near, far in pairs]
    neighbours = itertools.pairwise(limbs[: count + 1])
    return [(x << shift | y >> (_LIMB - shift)) & _MASK for x, y in neighbours]


def reduce_angle(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns an int32 n, right modulo 4, and the r within ±π/4 for which a finite x is n·π/2 +
    r.
    """
    integers, bits, bias, count = (I64, 52, 1023, 6) if x.dtype is F64 else (I32, 23, 127, 3)
    raw = abs(x).bitcast(integers)
    # From 1/2 up, |x| = significand × 2^(shift - 1 - bits).
    shift = ((raw >> bits).to(I32) - (bias - 1)).max(0)
    significand = (raw & ((1 << bits) - 1) | 1 << bits).to(I64)
    factors = [significand & _MASK, significand >> _LIMB] if bits > _LIMB else [significand]
    window = [limb.to(I64) for limb in reversed(_window(shift, bias + 2, -1 - bits, count))]
    limbs, carry = list[Scalar](), number(0, I64)
    for place in range(count):
        carry = sum((y * window[place - i] for i, y in enumerate(factors[: place + 1])), carry)
        limbs.insert(0, (carry & _MASK).to(I32))
        carry >>= _LIMB
    # The top two bits are the quadrant. Past a half, the fraction is taken from the next one.
    is_past_half = (limbs[0] >> (_LIMB - 3)) & 1
    quadrant = (limbs[0] >> (_LIMB - 2)) + is_past_half
    limbs = [limb ^ (-is_past_half & _MASK) for limb in limbs]
    limbs[0] &= _MASK >> 2
    fraction = x.like(0)
    for limb in reversed(limbs):
        fraction = fraction * 2.0**-_LIMB + limb.to(x.dtype)
    r = fraction * (math.pi / 2 * 2.0 ** (2 - _LIMB))
    r = select(is_past_half.equals(1) ^ (x < 0), -r, r)
    is_small = abs(x) <= math.pi / 4
    return select(is_small, 0, select(x < 0, -quadrant, quadrant)), select(is_small, x, r)
