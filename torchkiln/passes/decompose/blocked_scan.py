"""Scans in linear time, for targets that have no sequential kernel.

A block's elements are combined in all pairs, which vectorizes. Each block then takes in the total
of those before it, which is the same problem on far fewer elements.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torchkiln.common.dtypes import I32, DType
from torchkiln.dialect import Scan, build
from torchkiln.dialect.scalar import Scalar, combine, identity_of, indices, lookup, read, select
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import ceil_div
from torchkiln.ir.tensor import Tensor

PASS = Pass("scan-in-blocks", "Express kiln.scan as a few kiln.map")
OF_LOGARITHMS = Pass("scan-logarithms", "The same, where one step after another would be slower")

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
    """Scans along the middle axis of three."""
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


def _running(kind: str, x: Tensor) -> Tensor:
    return _scanned(x, _plain(kind, x.dtype))


@OF_LOGARITHMS.rewrite(Scan)
def of_logarithms(op: Scan) -> Tensor | None:
    monoid = _Monoid("logcumsumexp", -math.inf, _log_sum_exp, _log_add_exp)
    return (
        _scanned(build.convert(op.input, op.type.dtype), monoid) if op.kind == "logsumexp" else None
    )


@PASS.rewrite(Scan)
def in_blocks(op: Scan) -> list[Tensor]:
    x = build.convert(op.input, op.type.dtype)
    found = of_logarithms(op) or _running(op.kind, x)
    if op.kind == "product" and x.dtype.is_float:
        # A later block may overflow by itself, where one product after another stays zero.
        is_finite = build.compute(x.shape, (abs(read(x)) < math.inf).to(I32))
        all_finite = read(_running("min", is_finite)) > 0
        return [build.compute(x.shape, select(read(found).is_nan() & all_finite, 0, read(found)))]
    if len(op.types) == 1:
        return [found]
    leads = read(x).equals(read(found)) | read(x).is_nan()
    return [found, _running("max", build.compute(x.shape, select(leads, indices(x.shape)[1], 0)))]
