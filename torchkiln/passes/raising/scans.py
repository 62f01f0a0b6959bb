"""Running sums, products and extrema, in linear time and on any target.

A block's elements are combined in all pairs, which vectorizes. Each block then takes in the total
of those before it, which is the same problem on far fewer elements.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchkiln.common.dtypes import BOOL, I32, I64, DType
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar, combine, identity_of, indices, lookup, read, select
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.raising.arguments import axis_of, store

PASS = Pass("raise-scans", "Turn running sums, products and extrema into a few kiln.map")

_BLOCKS = (16, 64, 256)  # Level by level. Of 2³¹ elements, they leave 8192 totals.
_LONGEST_AT_ONCE = 64


@dataclass(frozen=True)
class _Monoid:
    label: str
    identity: float
    reduce: Callable[[Scalar], Scalar]
    merge: Callable[[Scalar, Scalar], Scalar]


def _plain(kind: str, dtype: DType) -> _Monoid:
    label = {"product": "cumprod"}.get(kind, f"cum{kind}")
    return _Monoid(
        label, identity_of(kind, dtype), lambda x: x.reduce(kind), partial(combine, kind)
    )


def _shift_for(peak: Scalar) -> Scalar:
    return select(abs(peak).equals(math.inf), 0, peak)


def _log_sum_exp(x: Scalar) -> Scalar:
    shift = _shift_for(x.reduce("max"))
    return (x - shift).apply("exp").reduce("sum").apply("log") + shift


def _log_add_exp(x: Scalar, y: Scalar) -> Scalar:
    shift = _shift_for(x.max(y))
    return ((x - shift).apply("exp") + (y - shift).apply("exp")).apply("log") + shift


def _scanned(x: Tensor, monoid: _Monoid, sizes: tuple[int, ...] = _BLOCKS) -> Tensor:
    """Along the middle axis of three."""
    outer, length, inner = x.shape
    is_last = not sizes or range_of(length).high <= max(_LONGEST_AT_ONCE, sizes[0])
    size = length if is_last else sizes[0]
    count = 1 if is_last else ceil_div(length, size)
    shape = (outer, count, size, size, inner)
    row, block, other, own, column = indices(shape)
    # What lies past the end reaches only results past the end.
    is_whole = count * size == length
    element = (
        read(build.reshape(x, (outer, count, size, 1, inner)))
        if is_whole
        else lookup(x, [row, block * size + other, column])
    )
    value = monoid.reduce(select(other <= own, element, monoid.identity))
    if not is_last:
        once_each = (outer, count, size, 1, inner)
        (totals,) = build.compute_all(once_each, [], [monoid.reduce(element)], [2], monoid.label)
        earlier = _scanned(build.reshape(totals, (outer, count, inner)), monoid, sizes[1:])
        carried = lookup(earlier, [row, block - 1, column])
        value = select(block > 0, monoid.merge(carried, value), value)
    (found,) = build.compute_all(shape, [], [value], [2], monoid.label)
    found = build.reshape(found, (outer, count * size, inner))
    return found if is_whole else build.compute(x.shape, lookup(found, indices(x.shape)))


def _along(x: Tensor, axis: int, monoid: _Monoid) -> Tensor:
    if 0 in x.shape or not x.rank:
        return x
    axis = axis_of(axis, x.rank)
    shape = (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :]))
    return build.reshape(_scanned(build.reshape(x, shape), monoid), x.shape)


def running(kind: str, x: Tensor, axis: int) -> Tensor:
    """In the dtype that arithmetic on `x` is done in."""
    wide = I64 if x.dtype is BOOL or x.dtype.is_unsigned else x.dtype.widened
    return _along(build.convert(x, wide), axis, _plain(kind, wide))


@PASS.rewrite("aten.cumsum")
def cumsum(result: Tensor, x: Tensor, axis: int, *_: Any) -> Tensor:
    return store(result, read(running("sum", build.convert(x, result.dtype), axis)))


@PASS.rewrite("aten.cumprod")
def cumprod(result: Tensor, x: Tensor, axis: int, *_: Any) -> Tensor:
    x = build.convert(x, result.dtype)
    value = read(running("product", x, axis))
    if not value.dtype.is_float:
        return store(result, value)
    # A later block may overflow by itself, where one product after another would have stayed zero.
    is_finite = abs(read(x).widened()) < math.inf
    all_finite = read(running("min", build.compute(x.shape, is_finite.to(I32)), axis)) > 0
    return store(result, select(value.is_nan() & all_finite, 0, value))


def _running_extreme(kind: str, result: Tensor, x: Tensor, axis: int) -> list[Tensor]:
    extremes = read(running(kind, x, axis))
    value, position = read(x).to(extremes.dtype), (indices(x.shape) or [scalar.size(0)])[axis]
    # Of equals the last counts, and so does each further NaN.
    leaders = build.compute(x.shape, select(value.equals(extremes) | value.is_nan(), position, 0))
    return [store(result, extremes), running("max", leaders, axis)]


PASS.rewrite("aten.cummax")(partial(_running_extreme, "max"))
PASS.rewrite("aten.cummin")(partial(_running_extreme, "min"))


@PASS.rewrite("aten.logcumsumexp")
def running_log_sum_exp(result: Tensor, x: Tensor, axis: int) -> Tensor:
    monoid = _Monoid("logcumsumexp", -math.inf, _log_sum_exp, _log_add_exp)
    return store(result, read(_along(build.convert(x, x.dtype.widened), axis, monoid)))
