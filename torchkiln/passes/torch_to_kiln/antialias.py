"""Antialiased resizing: along each axis, a filter that is as wide as the image shrinks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size, ceil_div, larger
from torchkiln.ir.tensor import Tensor

PASS = Pass("convert-smoothing", "Turn antialiased resizing into a weighted sum along each axis")

_Filter = Callable[[Scalar], Scalar]


def _triangle(x: Scalar) -> Scalar:
    return (1 - x).max(0)


def _cubic(x: Scalar) -> Scalar:
    far = (((x - 5) * x + 8) * x - 4) * -0.5
    return select(x < 1, (x * 1.5 - 2.5) * x * x + 1, select(x < 2, far, 0))


def _along(
    x: Tensor, axis: int, new: Size, aligns: bool, factor: float | None, reach: int, weigh: _Filter
) -> Tensor:
    old, one = x.shape[axis], scalar.number(1, x.dtype)
    most: Size
    if factor and not aligns:
        scale, most = one.like(1 / factor), math.ceil(reach * max(1 / factor, 1))
    else:
        top, bottom = old - aligns, larger(new - aligns, 1)
        scale = select(scalar.size(new) > int(aligns), one.like(top) / one.like(bottom), 0)
        most = larger(ceil_div(reach * top, bottom), reach)
    taps, stretch = 2 * most + 1, scale.max(1)

    def tap_at(at: Scalar, tap: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Returns a tap's position, whether it counts, and its distance from the centre."""
        centre = scale * (at.to(x.dtype) + 0.5)
        position = (centre - stretch * reach + 0.5).to(I64).max(0) + tap
        counts = position < (centre + stretch * reach + 0.5).to(I64).min(old)
        return position, counts, abs(position.to(x.dtype) - centre + 0.5) / stretch

    position, counts, distance = tap_at(*indices(shape := (new, taps)))
    weight = select(counts, weigh(distance), 0)
    total = weight.reduce("sum")
    weight = weight / select(total.equals(0), 1, total)
    # Between equal sizes eager copies, whatever the scale.
    at, tap = indices(shape)
    copies = scalar.size(new).equals(old)
    weight = select(copies, tap.equals(0).to(x.dtype), weight)
    position = select(copies, select(tap.equals(0), at, -1), select(counts, position, -1))
    tables = *build.compute_all(shape, [weight], [], [1], "resize"), build.compute(shape, position)
    places = indices(whole := build.replaced(x.shape, axis, new, taps))
    weight, position = (read(build.along(table, axis, len(whole))) for table in tables)
    term = lookup(x, [*places[:axis], position, *places[axis + 2 :]]) * weight
    (resized,) = build.compute_all(whole, [], [term.reduce("sum")], [axis + 1], "resize")
    return build.reshape(resized, build.replaced(x.shape, axis, new))


def _resized(
    reach: int,
    weigh: _Filter,
    result: Tensor,
    x: Tensor,
    _: Sequence[Size],
    aligns: bool,
    *factors: Any,
) -> Tensor:
    x = build.convert(x, x.dtype.widened)
    for axis, factor in enumerate(factors, 2):
        if x.shape[axis] != result.shape[axis]:
            x = _along(x, axis, result.shape[axis], aligns, factor, reach, weigh)
    return build.convert(x, result.dtype)


PASS.rewrite("aten._upsample_bilinear2d_aa")(partial(_resized, 1, _triangle))
PASS.rewrite("aten._upsample_bicubic2d_aa")(partial(_resized, 2, _cubic))
