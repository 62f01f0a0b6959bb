"""Winograd's F(2×2, 3×3) and F(4×4, 3×3). An output tile is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A."""

from collections.abc import Callable
from dataclasses import dataclass

from torchkiln.dialect.scalar import Scalar

_Transform = Callable[..., list[Scalar]]


def _input_2(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> list[Scalar]:
    return [a - c, b + c, c - b, b - d]


def _output_2(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> list[Scalar]:
    return [a + b + c, b - c - d]


def _input_4(a: Scalar, b: Scalar, c: Scalar, d: Scalar, e: Scalar, f: Scalar) -> list[Scalar]:
    even_1, odd_1, even_2, odd_2 = e - c * 4, d - b * 4, e - c, d - b
    return [
        a * 4 + (e - c * 5),
        even_1 + odd_1,
        even_1 - odd_1,
        even_2 + odd_2 * 2,
        even_2 - odd_2 * 2,
        b * 4 + (f - d * 5),
    ]


def _output_4(a: Scalar, b: Scalar, c: Scalar, d: Scalar, e: Scalar, f: Scalar) -> list[Scalar]:
    even_1, odd_1, even_2, odd_2 = b + c, b - c, d + e, d - e
    return [a + even_1 + even_2, odd_1 + odd_2 * 2, even_1 + even_2 * 4, odd_1 + odd_2 * 8 + f]


@dataclass(frozen=True)
class Form:
    side: int  # Of an output tile.
    weights: tuple[tuple[float, ...], ...]  # G
    input: _Transform  # Bᵀ
    output: _Transform  # Aᵀ

    @property
    def span(self) -> int:
        return self.side + 2

    @property
    def points(self) -> int:
        return self.span**2


FORMS = (
    Form(2, ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)), _input_2, _output_2),
    Form(
        4,
        (
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        _input_4,
        _output_4,
    ),
)
