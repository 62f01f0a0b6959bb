"""Keys and values that are rows of a pool, which decode attention reads where they are."""

from dataclasses import dataclass, replace
from typing import cast

from torchkiln.analysis.layout import Groups, Layout, locate
from torchkiln.dialect import Map, producer
from torchkiln.dialect.scalar import INDEX, LOOKUP, READ
from torchkiln.ir.index import Index, maximum, minimum, to_index
from torchkiln.ir.sizes import static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.attention.flash import is_rows
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.kernel import Kernel, Operand


@dataclass(frozen=True)
class Rows:
    """`[heads, keys, features]`: a tensor itself, or what a table picks from a pool's rows."""

    operand: Operand
    table: Operand | None = None
    pool: tuple[int, ...] = ()

    def start(self, kernel: Kernel, head: Index, key: Index) -> Index:
        """Returns the offset of a key's first feature. With a table, the key must exist."""
        at = kernel[self.operand].at
        if self.table is None:
            return at.offset([head, key, 0])
        (count, width), first = self.pool, at.offset([head, 0, 0])
        row = kernel[self.table].memory.element(first // width + key)
        # A row outside the pool fails the call, by a check of its own.
        return (
            maximum(minimum(to_index(kernel.vectors.number(row)), count - 1), 0) * width
            + first % width
        )


def rows_of(launch: CpuLaunch, tensor: Tensor, groups: Groups) -> Rows:
    stored, layout = locate(tensor)
    found, features = _lookup_of(stored), tensor.shape[-1]
    if found and is_rows(layout) and layout.stride(-2) == found[0].shape[1]:
        pool, table = found
        is_split = isinstance(features, int) and pool.shape[1] % features == 0
        if is_split and layout.starts_rows_at_multiples(cast(int, features)):
            launch.note((layout, pool.shape))
            places = launch.input(table, Layout.contiguous(table.shape).__eq__)
            whole = launch.input(pool, Layout.contiguous(pool.shape).__eq__)
            return Rows(
                replace(whole, layout=layout).grouped(groups), places, static(pool.shape) or ()
            )
    return Rows(launch.input(tensor, is_rows).grouped(groups))


def _lookup_of(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """Matches an embedding's lookup, which may widen. Returns its pool and its table."""
    op = producer(tensor, Map)
    if op is None or op.label != "embedding" or op.axes or len(op.body) > 1:
        return None
    value = op.body[0].operands[0] if op.body[0].op == "arith.extf" else op.body[0]
    if value.op != LOOKUP or len(value.operands) != 2 or not static(value.detail.shape):
        return None
    (row, column), pool = value.operands, value.detail
    is_whole_rows = (column.op, column.detail) == (INDEX, -1) and op.shape[-1] == pool.shape[1]
    if is_whole_rows and row.op == READ and row.detail.shape == (*op.shape[:-1], 1):
        return pool, row.detail
    return None
