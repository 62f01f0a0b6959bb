"""Sorting, selecting and searching."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import Order, build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.dialect.unbacked import rely_on
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size, product
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.passes.torch_to_kiln.arguments import Argument, axis_of, element, result_type, store

PASS = Pass(
    "convert-orderings", "Turn sort, topk and medians into kiln.order, and bisect in searches"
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
    """Returns the values and positions of `count` ranks.

    `first` makes the first of those from the rows.
    """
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


def _one_rank(
    result: Tensor, x: Tensor, axis: int, rank: Callable[[Tensor], Scalar], least: int = 1
) -> list[Tensor]:
    rely_on((x.shape or (1,))[axis], at_least=least)
    return _ranked(result, x, axis, 1, rank)


def order_of(vector: Tensor, *, descending: bool = False) -> Tensor:
    """Returns the positions of its elements in a stable sort."""
    return sort(vector, vector, 0, descending)[1]


@PASS.rewrite("aten.sort")
def sort(result: Tensor, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    count = (result.shape or (1,))[axis]
    return _ranked(result, x, axis, count, lambda _: scalar.size(0), descending)


@PASS.rewrite("aten.sort.stable")
def stable_sort(result: Tensor, x: Tensor, _: Any, axis: int, descending: bool) -> list[Tensor]:
    return sort(result, x, axis, descending)


@PASS.rewrite("aten.topk")
def topk(result: Tensor, x: Tensor, _k: Any, axis: int, largest: bool, _: bool) -> list[Tensor]:
    rely_on((x.shape or (1,))[axis] - (result.shape or (1,))[axis], at_least=0)
    return sort(result, x, axis, largest)


@PASS.rewrite("aten.kthvalue")
def kth_value(result: Tensor, x: Tensor, k: int, axis: int, _: bool) -> list[Tensor]:
    return _one_rank(result, x, axis, lambda _: scalar.size(k - 1), k)


def median(
    skips_nan: bool, result: Tensor, x: Tensor, axis: int | None = None, *_: Any
) -> list[Tensor]:
    def wanted(rows: Tensor) -> Scalar:
        count = (~read(rows).widened().is_nan()).to(I64).reduce("sum")
        middle = (count - 1).max(0) / 2
        rank = middle if skips_nan else select(count < rows.shape[-1], count, middle)
        return read(build.compute_all(rows.shape, [], [rank], [1], "median")[0])

    if axis is not None:
        return _one_rank(result, x, axis, wanted)
    count = x.type.count
    values = _ranked(result, build.reshape(x, [count]), 0, 1, wanted)[0]
    if range_of(count).low > 0:
        return [values]
    nothing = math.nan if x.dtype.is_float else x.dtype.limits[0] * (x.dtype.bytes >= 4)
    return [build.compute((), select(scalar.size(count) > 0, read(values), nothing), "median")]


PASS.rewrite("aten.median", "aten.median.dim")(partial(median, False))
PASS.rewrite("aten.nanmedian", "aten.nanmedian.dim")(partial(median, True))


def bisected(length: Size, is_past: Callable[[Scalar], Scalar]) -> Scalar:
    """Returns the first position that `is_past`, by eager's own steps: so unsorted edges give
    the same.
    """
    start, end = scalar.size(0), scalar.size(length)
    for _ in range(math.ceil(math.log2(min(range_of(length).high, _MOST_EDGES) + 1))):
        middle = (start + end) >> 1
        goes_left = is_past(middle) | (start >= end)
        start, end = select(goes_left, start, middle + 1), select(goes_left, middle, end)
    return start


@PASS.rewrite("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def search_sorted(
    result: Tensor,
    edges: Tensor,
    x: Argument,
    _int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    common, row = result_type(edges, x), indices(result.shape)[: edges.rank - 1]
    value = element(x, common).widened()

    def is_past(position: Scalar) -> Scalar:
        place = position if sorter is None else lookup(sorter, [*row, position])
        edge = lookup(edges, [*row, place]).to(common).widened()
        return edge > value if right or side == "right" else edge >= value

    return store(result, bisected(edges.shape[-1], is_past), "search")


@PASS.rewrite("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(result: Tensor, x: Argument, edges: Tensor, int32: bool, right: bool) -> Tensor:
    return search_sorted(result, edges, x, int32, right)
