"""Operators whose results have a data-dependent size, such as `nonzero` and `unique`."""

from typing import Any

from torchkiln.common.dtypes import I32, I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar, indices, lookup, read, select
from torchkiln.dialect.unbacked import settle
from torchkiln.ir.locations import current_line
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Size, product
from torchkiln.ir.tensor import Tensor, results_of
from torchkiln.passes.torch_to_kiln.arguments import axis_of, store
from torchkiln.passes.torch_to_kiln.compaction import (
    coordinates,
    counted,
    flat,
    last_of,
    numbering,
    packed,
    picked,
    placed,
    taken,
)
from torchkiln.passes.torch_to_kiln.scans import running
from torchkiln.passes.torch_to_kiln.sorts import bisected, order_of

PASS = Pass("convert-selections", "Turn nonzero, unique and their like into scans and scatters")


def _spelled_out(result: Tensor, positions: Tensor, x: Tensor) -> Scalar:
    """Returns, at each row of `result`, the coordinates in `x` of a flat position."""
    value, axis = scalar.size(0), indices(result.shape)[1]
    for number, at in enumerate(coordinates(read(build.along(positions, 0, 2)), x.shape)):
        value = select(axis.equals(number), at, value)
    return value


@PASS.rewrite("aten.nonzero")
def nonzero(result: Tensor, x: Tensor) -> Tensor:
    return store(result, _spelled_out(result, picked(x, result.shape[0]), x), "nonzero")


@PASS.rewrite("aten.nonzero_static")
def nonzero_static(result: Tensor, x: Tensor, count: Size, fill: int) -> Tensor:
    positions = packed(numbering(x.type.count), x, counted(x), count, -1)
    is_found = read(build.along(positions, 0, 2)) >= 0
    return store(result, select(is_found, _spelled_out(result, positions, x), fill), "nonzero")


@PASS.rewrite("aten.masked_select")
def masked_select(result: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    shape = build.broadcast_shapes(x.shape, mask.shape)
    return picked(build.broadcast(mask, shape), result.shape[0], build.broadcast(x, shape))


@PASS.rewrite("aten.repeat_interleave.Tensor")
def repeat_interleave(result: Tensor, repeats: Tensor, *_: Any) -> Tensor:
    count = read(repeats).to(I64)
    most = scalar.number(1 << 62, I64) / scalar.size(repeats.shape[0]).max(1)  # No sum wraps.
    message = f"a count of repeat_interleave{current_line()} is negative, or far too large"
    build.check(repeats.shape, (count < 0) | (count > most), message)
    ends = running("sum", build.compute(repeats.shape, count.max(0).min(most)), 0)
    settle(result.shape[0], last_of(ends))
    (position,) = indices(result.shape)
    passed = bisected(ends.shape[0], lambda at: lookup(ends, [at]) > position)
    return store(result, passed, "repeat_interleave")


def _in_order(rows: Tensor) -> Tensor:
    """Returns the rows' positions in lexicographic order."""
    count, width = rows.shape
    if not isinstance(width, int):
        raise NoMatch("the slices that it compares have a dynamic size")
    order = numbering(count)
    for column in reversed(range(width)):
        by_column = order_of(build.compute((count,), lookup(rows, [read(order), column])))
        order = taken(order, by_column)
    return order


def _unique(first: Tensor, x: Tensor, axis: int | None, *, sorts: bool) -> list[Tensor | None]:
    values, *others = results_of(first.op)
    moved = flat(x) if axis is None else build.move_axis(x, axis_of(axis, x.rank), 0)
    count, length = values.shape[axis or 0], moved.shape[0]
    rows = build.reshape(moved, (length, product(moved.shape[1:])))
    order = _in_order(rows) if sorts else numbering(length)
    position, column = indices(rows.shape)
    own, previous = (lookup(rows, [lookup(order, [at]), column]) for at in (position, position - 1))
    differs = (own.widened().compare("ne", previous.widened()) | position.equals(0)).to(I32)
    (is_first,) = build.compute_all(rows.shape, [], [differs.reduce("max") > 0], [1], "unique")
    totals = counted(is_first)
    settle(count, last_of(totals), most=length)
    starts = packed(numbering(length), is_first, totals, count)
    kind, column = indices(shape := (count, rows.shape[1]))
    kept = lookup(rows, [lookup(order, [lookup(starts, [kind])]), column])
    kept_rows = build.reshape(build.compute(shape, kept, "unique"), (count, *moved.shape[1:]))
    inverse = placed(build.compute((length,), read(totals) - 1), read(order), length)
    ends = build.lookup_or(starts, [indices((count,))[0] + 1], scalar.size(length))
    extras = (inverse, build.compute((count,), ends - read(starts)))
    return [
        build.move_axis(kept_rows, 0, axis or 0),
        # Those that were not asked for are empty.
        *(
            build.reshape(new, old.shape) if old.readers else None
            for old, new in zip(others, extras)
        ),
    ]


@PASS.rewrite("aten._unique", "aten._unique2")
def unique(result: Tensor, x: Tensor, *_: Any) -> list[Tensor | None]:
    return _unique(result, x, None, sorts=True)


@PASS.rewrite("aten.unique_dim")
def unique_slices(result: Tensor, x: Tensor, axis: int, *_: Any) -> list[Tensor | None]:
    return _unique(result, x, axis, sorts=True)


@PASS.rewrite("aten.unique_consecutive")
def unique_runs(result: Tensor, x: Tensor, _a: bool, _b: bool, axis: Any) -> list[Tensor | None]:
    return _unique(result, x, axis, sorts=False)
