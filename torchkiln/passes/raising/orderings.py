"""Sorting, selecting and searching."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import Order, build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size, product
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.passes.raising.arguments import axis_of, result_type, store

PASS = Pass(
    "raise-orderings", "Turn sort, topk and medians into kiln.order, and bisect in searches"
)

_MOST_EDGES = 2**31 - 1


def _ranked(
    result: Tensor,
    x: Tensor,
    axis: int,
    count: Size,
    first: Callable[[Tensor], Scalar],
    descending: bool = False,
) -> list[Tensor]:
    """The values and positions of `count` ranks. `first` makes the first of those from the rows."""
    axis = axis_of(axis, x.rank)
    moved = build.move_axis(build.with_rank(x, max(x.rank, 1)), axis, -1)
    *batch, length = moved.shape
    rows, shape = build.reshape(moved, (product(batch), length)), (product(batch), count)
    positions = Order(
        input=rows,
        first=build.compute((shape[0], 1), first(rows)),
        descending=descending,
        types=(TensorType(shape, I64),),
    ).emit()
    values = build.compute(shape, lookup(rows, [indices(shape)[0], read(positions)]), "sort")
    spread = (build.reshape(y, (*batch, count)) for y in (values, positions))
    return [build.reshape(build.move_axis(y, -1, axis), result.shape) for y in spread]


@PASS.rewrite("aten.sort")
def sort(result: Tensor, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    count = (result.shape or (1,))[axis]
    return _ranked(result, x, axis, count, lambda _: scalar.size(0), descending)


@PASS.rewrite("aten.sort.stable")
def stable_sort(result: Tensor, x: Tensor, _: Any, axis: int, descending: bool) -> list[Tensor]:
    return sort(result, x, axis, descending)


@PASS.rewrite("aten.topk")
def topk(result: Tensor, x: Tensor, _k: Any, axis: int, largest: bool, _: bool) -> list[Tensor]:
    return sort(result, x, axis, largest)


@PASS.rewrite("aten.kthvalue")
def kth_value(result: Tensor, x: Tensor, k: int, axis: int, _: bool) -> list[Tensor]:
    return _ranked(result, x, axis, 1, lambda _: scalar.size(k - 1))


def median(
    skips_nan: bool, result: Tensor, x: Tensor, axis: int | None = None, *_: Any
) -> list[Tensor]:
    def wanted(rows: Tensor) -> Scalar:
        count = (~read(rows).widened().is_nan()).to(I64).reduce("sum")
        middle = (count - 1).max(0) / 2
        rank = middle if skips_nan else select(count < rows.shape[-1], count, middle)
        return read(build.compute_all(rows.shape, [], [rank], [1], "median")[0])

    x = build.reshape(x, [x.type.count]) if axis is None else x
    return _ranked(result, x, axis or 0, 1, wanted)


PASS.rewrite("aten.median", "aten.median.dim")(partial(median, False))
PASS.rewrite("aten.nanmedian", "aten.nanmedian.dim")(partial(median, True))


@PASS.rewrite("aten.searchsorted.Tensor")
def search_sorted(
    result: Tensor,
    edges: Tensor,
    x: Tensor,
    _int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    """By eager's own steps, so that a NaN or unsorted edges give what they give there."""
    common, length = result_type(edges, x), edges.shape[-1]
    row = indices(x.shape)[: edges.rank - 1]
    value, start, end = read(x).to(common).widened(), scalar.size(0), scalar.size(length)
    for _ in range(math.ceil(math.log2(min(range_of(length).high, _MOST_EDGES) + 1))):
        middle = (start + end) >> 1
        place = middle if sorter is None else lookup(sorter, [*row, middle])
        edge = lookup(edges, [*row, place]).to(common).widened()
        is_past = (edge > value if right or side == "right" else edge >= value) | (start >= end)
        start, end = select(is_past, start, middle + 1), select(is_past, middle, end)
    return store(result, start, "search")
