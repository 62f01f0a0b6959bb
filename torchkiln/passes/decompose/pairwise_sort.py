"""Sorting by comparing all pairs. That takes n² steps, but they are vectorized and threaded."""

from torchkiln.common.dtypes import I64
from torchkiln.dialect import Order, build, scalar
from torchkiln.dialect.scalar import indices, read
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.torch_to_kiln.scatters import scatter_at

PASS = Pass("rank-by-pairs", "Express kiln.order as a map and a scatter")
OF_SHORT_ROWS = Pass("rank-short-rows", "The same, for rows so short that it is the faster way")

_SHORT = 128


@PASS.rewrite(Order)
def by_pairs(op: Order) -> Tensor:
    rows, length = op.input.shape
    shape = (rows, length, length)
    mine = read(build.reshape(op.input, (rows, length, 1))).widened()
    other = read(build.reshape(op.input, (rows, 1, length))).widened()
    low, high = (mine, other) if op.descending else (other, mine)
    _, position, other_position = indices(shape)
    precedes = (low < high) | (high.is_nan() & ~low.is_nan())
    ties = (low.equals(high) | (low.is_nan() & high.is_nan())) & (other_position < position)
    (ranks,) = build.compute_all(shape, [], [(precedes | ties).to(I64).reduce("sum")], [2], "sort")
    row, position = indices(op.input.shape)
    places = read(build.reshape(ranks, op.input.shape)) - read(op.first)
    zeros, positions = (
        build.compute(op.type.shape, scalar.size(0)),
        build.compute(op.input.shape, position),
    )
    return scatter_at(zeros, [row, places], positions, "replace", distinct=True)


@OF_SHORT_ROWS.rewrite(Order)
def if_short(op: Order) -> Tensor | None:
    is_empty = 0 in (*op.input.shape, *op.type.shape)
    return by_pairs(op) if is_empty or range_of(op.input.shape[1]).high <= _SHORT else None
