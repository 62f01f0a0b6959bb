"""Powers as formulas, with the cheap exponents spelt out."""

from torchkiln.common.dtypes import BOOL
from torchkiln.dialect.scalar import CONSTANT, Scalar, select


def power(base: Scalar, exponent: Scalar) -> Scalar:
    known = exponent.detail if exponent.op == CONSTANT else None
    if known in (0, 1, 2, 3):
        return [base.like(1), base, base * base, base * base * base][int(known)]
    if not base.dtype.is_float:
        return _integer_power(base, exponent)
    if known in (-1, -2):
        return 1 / power(base, base.like(-known))
    if known in (0.5, -0.5):
        return base.apply("sqrt") if known > 0 else 1 / base.apply("sqrt")
    return base.apply("powf", exponent)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    result, square = base.like(1), base
    for bit in range(7):  # Any higher power of a number other than 0 and ±1 has wrapped around.
        result = select(((exponent >> bit) & 1).equals(1), result * square, result)
        square = square * square
    vanishes = select(
        exponent < 0, abs(base).compare("ne", 1), (exponent > 127) & ~(base & 1).to(BOOL)
    )
    return select(vanishes, 0, result)
