"""Sorting a long scatter's updates by row, so that a GPU can reduce each row's run in parallel."""

from torchkiln.dialect import Scatter, build
from torchkiln.dialect.scalar import indices, lookup, read, select
from torchkiln.ir.program import current_program
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import estimate
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.decompose.radix_sort import sorting_order

PASS = Pass("sort-scatters", "Sort the updates of a long scatter by row")

_LEAST_UPDATES = 1024  # One thread goes through fewer in the time of the sort's dispatches.
_WIDE = 1 << 14  # So many columns have threads enough.
_MOST_BITS = 40  # No card holds more rows.


@PASS.rewrite(Scatter)
def sort_by_row(op: Scatter) -> Tensor | None:
    if op.distinct or op.grouped or 0 in (*op.updates.shape, *op.type.shape):
        return None
    count, width = (estimate(x, current_program().sizes.examples) for x in op.updates.shape)
    if count < _LEAST_UPDATES or width >= _WIDE:
        raise NoMatch("it has few updates, or a thread for each column is enough")
    height, row = op.type.shape[0], read(op.rows)
    keys = build.compute(
        op.rows.shape, select((row >= 0) & (row < height), row, height), "sort keys"
    )
    bits = int(min(range_of(height).high, 1 << _MOST_BITS)).bit_length()
    order = build.reshape(sorting_order(build.with_rank(keys, 2), bits), op.rows.shape)
    moved = lookup(op.updates, [read(build.along(order, 0, 2)), indices(op.updates.shape)[1]])
    return op.but(
        rows=build.compute(op.rows.shape, lookup(keys, [read(order)]), "scatter rows"),
        updates=build.compute(op.updates.shape, moved),
        grouped=True,
    ).emit()
