"""`grid_sample`. A neighbour outside the image is never read, so its weight multiplies nothing."""

import functools
import itertools
from collections.abc import Callable, Sequence

from torchkiln.common.dtypes import I64
from torchkiln.dialect import build
from torchkiln.dialect.scalar import Scalar, indices, lookup, select
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.arguments import store

PASS = Pass("convert-sampling", "Turn grid_sample into kiln.map")

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_CUBIC = -0.75
_LEAST_VECTOR_CHANNELS = 8

_Corners = list[tuple[Sequence[Scalar], Scalar]]  # Each neighbour's position and weight.


def _padded(x: Scalar, size: Size, padding: int, aligns: bool) -> Scalar:
    if padding == _REFLECTION:
        low, span = (0, x.like(size - 1)) if aligns else (-0.5, x.like(size))
        distance = abs(x - low)
        folded = distance - (distance / (span * 2)).apply("floor") * (span * 2)
        x = select(span > 0, folded.min(span * 2 - folded) + low, 0)
    return x if padding == _ZEROS else x.max(0).min(x.like(size - 1))


def _index(x: Scalar) -> Scalar:
    return select(abs(x) < 2.0**31, x, -1).to(I64)


def _cubic_weights(t: Scalar) -> Sequence[Scalar]:
    def near(x: Scalar) -> Scalar:
        return (x * (_CUBIC + 2) - (_CUBIC + 3)) * x * x + 1

    def far(x: Scalar) -> Scalar:
        return ((x * _CUBIC - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return far(t + 1), near(t), near(1 - t), far(2 - t)


@PASS.rewrite("aten.grid_sampler_2d", "aten.grid_sampler_3d")
def grid_sample(
    result: Tensor, image: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool
) -> Tensor:
    if image.shape[1] in range(_LEAST_VECTOR_CHANNELS):
        batch, channel, *at = indices(result.shape)
        planes = build.copy(build.move_axis(grid, -1, 0))  # So that a coordinate is a plain load.
        corners = _corners(image.shape[2:], planes, [batch, *at], mode, padding, aligns)
        return store(
            result, _blend(lambda x: lookup(image, [batch, channel, *x]), corners), "grid_sample"
        )
    # With its channels last, a neighbour is a plain load and its weight is computed once.
    pixels, shape = build.copy(build.move_axis(image, 1, -1)), (*grid.shape[:-1], image.shape[1])
    batch, *at, channel = indices(shape)
    corners = _corners(
        image.shape[2:], build.move_axis(grid, -1, 0), [batch, *at], mode, padding, aligns
    )
    value = _blend(lambda x: lookup(pixels, [batch, *x, channel]), corners).to(result.dtype)
    return build.move_axis(build.compute(shape, value, "grid_sample"), -1, 1)


def _blend(pixel: Callable[[Sequence[Scalar]], Scalar], corners: _Corners) -> Scalar:
    first, *others = (pixel(places).widened() * weight for places, weight in corners)
    return sum(others, first)


def _corners(
    sizes: Sequence[Size],
    planes: Tensor,
    point: list[Scalar],
    mode: int,
    padding: int,
    aligns: bool,
) -> _Corners:
    def taps(part: int, size: Size) -> list[tuple[Scalar, Scalar]]:
        """Returns the index and the weight of each neighbour along one axis."""
        given = lookup(planes, [part, *point]).widened()
        x = (given + 1) * (given.like(size - 1 if aligns else size) * 0.5) - (0 if aligns else 0.5)
        if mode not in (_BILINEAR, _NEAREST):
            first = x.apply("floor")
            places = (_padded(first + i, size, padding, aligns) for i in range(-1, 3))
            return list(zip(map(_index, places), _cubic_weights(x - first)))
        x = _padded(x, size, padding, aligns)
        if mode == _NEAREST:
            return [(_index(x.apply("roundeven")), x.like(1))]
        first = x.apply("floor")
        return [(_index(first), first + 1 - x), (_index(first + 1), x - first)]

    axes = [taps(part, size) for part, size in enumerate(reversed(sizes))]
    corners = (zip(*corner) for corner in itertools.product(*reversed(axes)))
    return [(places, functools.reduce(Scalar.__mul__, weights)) for places, weights in corners]
