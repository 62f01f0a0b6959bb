"""Sorting, searching and running extrema, by comparing all pairs along an axis.

That takes n² steps, as IREE's own sort does, but they are vectorized and threaded.
"""

import math
from functools import partial
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.raising.arguments import axis_of, result_type
from torchkiln.passes.raising.scatters import scatter_at

PASS = Pass(
    "raise-orderings", "Turn sort, topk, median, searchsorted and running extrema into kiln.map"
)


class _Pairs:
    """Each element along an axis, against every other."""

    def __init__(self, x: Tensor, axis: int) -> None:
        self.axis = axis_of(axis, x.rank)
        self.rows = build.move_axis(build.with_rank(x, max(x.rank, 1)), self.axis, -1)
        *self.batch, length = self.rows.shape
        self.shape = (*self.batch, length, length)
        self.mine = read(build.reshape(self.rows, (*self.batch, length, 1))).widened()
        self.other = read(build.reshape(self.rows, (*self.batch, 1, length))).widened()
        *_, self.position, self.other_position = indices(self.shape)

    def over_others(self, label: str, *values: Scalar) -> list[Tensor]:
        results = build.compute_all(self.shape, [], values, [self.rows.rank], label)
        return [build.reshape(result, self.rows.shape) for result in results]

    def restore(self, result: Tensor, *tensors: Tensor) -> list[Tensor]:
        return [build.reshape(build.move_axis(x, -1, self.axis), result.shape) for x in tensors]

    def ranks(self, descending: bool = False) -> Tensor:
        """Each element's place in a stable sort. NaN is the largest."""
        low, high = (self.mine, self.other) if descending else (self.other, self.mine)
        precedes = _less(low, high)
        ties = (low.equals(high) | (low.is_nan() & high.is_nan())) & (
            self.other_position < self.position
        )
        return self.over_others("sort", (precedes | ties).to(I64).reduce("sum"))[0]

    def take(self, result: Tensor, places: Scalar, count: Any) -> list[Tensor]:
        """The values and positions of the elements whose place is from 0 to `count`."""
        *at, position = indices(self.rows.shape)
        shape = (*self.batch, count)
        positions = build.compute(self.rows.shape, position)
        order = scatter_at(
            build.compute(shape, scalar.size(0)), [*at, places], positions, "replace"
        )
        return self.restore(
            result, build.compute(shape, lookup(self.rows, [*at, read(order)]), "sort"), order
        )


def _less(low: Scalar, high: Scalar) -> Scalar:
    return (low < high) | (high.is_nan() & ~low.is_nan())


@PASS.rewrite("aten.sort")
def sort(result: Tensor, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    pairs = _Pairs(x, axis)
    return pairs.take(result, read(pairs.ranks(descending)), (result.shape or (1,))[axis])


@PASS.rewrite("aten.sort.stable")
def stable_sort(result: Tensor, x: Tensor, _: Any, axis: int, descending: bool) -> list[Tensor]:
    return sort(result, x, axis, descending)


@PASS.rewrite("aten.topk")
def topk(result: Tensor, x: Tensor, _k: Any, axis: int, largest: bool, _: bool) -> list[Tensor]:
    return sort(result, x, axis, largest)


@PASS.rewrite("aten.kthvalue")
def kth_value(result: Tensor, x: Tensor, k: int, axis: int, _: bool) -> list[Tensor]:
    pairs = _Pairs(x, axis)
    return pairs.take(result, read(pairs.ranks()) - (k - 1), 1)


def median(
    skips_nan: bool, result: Tensor, x: Tensor, axis: int | None = None, *_: Any
) -> list[Tensor]:
    pairs = _Pairs(build.reshape(x, [x.type.count]), 0) if axis is None else _Pairs(x, axis)
    count = (~pairs.other.is_nan()).to(I64).reduce("sum")
    middle = (count - 1).max(0) / 2
    (wanted,) = pairs.over_others(
        "median", middle if skips_nan else select(count < pairs.shape[-1], count, middle)
    )
    return pairs.take(result, read(pairs.ranks()) - read(wanted), 1)


def running_extreme(kind: str, result: Tensor, x: Tensor, axis: int) -> list[Tensor]:
    pairs = _Pairs(x, axis)
    seen, value = pairs.other_position <= pairs.position, pairs.other
    extreme = select(seen, value, scalar.identity_of(kind, value.dtype)).reduce(kind)
    last = select(seen & (value.equals(extreme) | value.is_nan()), pairs.other_position, 0).reduce(
        "max"
    )
    return pairs.restore(result, *pairs.over_others(f"cum{kind}", extreme.to(x.dtype), last))


PASS.rewrite("aten.median", "aten.median.dim")(partial(median, False))
PASS.rewrite("aten.nanmedian", "aten.nanmedian.dim")(partial(median, True))
PASS.rewrite("aten.cummax")(partial(running_extreme, "max"))
PASS.rewrite("aten.cummin")(partial(running_extreme, "min"))


@PASS.rewrite("aten.logcumsumexp")
def running_log_sum_exp(result: Tensor, x: Tensor, axis: int) -> list[Tensor]:
    pairs = _Pairs(x, axis)
    value = select(pairs.other_position <= pairs.position, pairs.other, -math.inf)
    peak = value.reduce("max")
    shift = select(abs(peak).equals(math.inf), 0, peak)
    total = (value - shift).apply("exp").reduce("sum").apply("log") + shift
    return pairs.restore(result, *pairs.over_others("logcumsumexp", total.to(x.dtype)))


@PASS.rewrite("aten.searchsorted.Tensor")
def search_sorted(
    result: Tensor,
    edges: Tensor,
    x: Tensor,
    _int32: bool,
    right: bool,
    side: str | None,
    _sorter: Any,
) -> Tensor:
    common, length = result_type(edges, x), edges.shape[-1]
    edge = read(
        build.reshape(
            edges, build.replaced(edges.shape, -1, 1, length) if edges.rank > 1 else [length]
        )
    )
    edge, value = (
        edge.to(common).widened(),
        read(build.reshape(x, (*x.shape, 1))).to(common).widened(),
    )
    before = (
        ~_less(value, edge) if right or side == "right" else _less(edge, value) | value.is_nan()
    )
    count = before.to(result.dtype).reduce("sum")
    return build.reshape(
        build.compute_all((*x.shape, length), [], [count], [x.rank], "search")[0], result.shape
    )
