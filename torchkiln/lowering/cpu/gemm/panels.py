"""Weights rearranged into the panels that a tile reads in order."""

from dataclasses import replace

import numpy as np
from torch_mlir import ir

from torchkiln.dialect import Map, Reshape, Transpose, build
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import READ, indices, lookup, select, substitute, tensors_in
from torchkiln.ir.constants import WEIGHT, array_of, constant, weight_name
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import replace_uses
from torchkiln.ir.sizes import ceil_div, divide_exactly
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cpu.gemm.packing import Packing, pack_constant
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.memory import Buffer, Memory


def pack(matrix: Tensor, columns: int, parts: int = 1) -> Tensor:
    """Packs `[..., K, parts * N]` as `[..., panels, K, columns]`, padded with zeros.

    A constant is packed now, and anything else in a dispatch of its own.
    """
    if array_of(matrix) is not None:
        return pack_constant(Packing(columns, parts), matrix)
    *batch, k_size, total = matrix.shape
    if parts == 1 and (panels := divide_exactly(total, columns)) is not None:
        split = build.reshape(matrix, (*batch, k_size, panels, columns))
        return build.copy(build.move_axis(split, -2, -3))
    length, each = total // parts, columns // parts
    shape = (*batch, ceil_div(length, each), k_size, parts, each)
    *at, panel, row, part, lane = indices(shape)
    column = lane + panel * each
    value = lookup(matrix, [*at, row, column + part * length])
    value = select(column < length, value, 0) if parts > 1 else value
    return build.reshape(build.compute(shape, value, "pack"), (*shape[:-2], columns))


def share_with_lookups(matrix: Tensor, packed: Tensor) -> None:
    """Makes an embedding that is tied to this weight read the packed copy, so there is only one."""
    array, panels = array_of(matrix), array_of(packed)
    if array is None or panels is None or array.ndim != 2 or array.dtype != panels.dtype:
        return
    program = current_program()
    name = program.weights.name_of(array.T)
    for op in program.statements if name else ():
        if op.name == WEIGHT and weight_name(table := Tensor(op.result)) == name:
            readers = [as_kind(reader, Map) for reader in table.readers]
            if all(reader and table not in tensors_in(reader.body, READ) for reader in readers):
                for reader in filter(None, readers):
                    _look_up_in_panels(reader, table, panels)


def _look_up_in_panels(op: Map, table: Tensor, panels: np.ndarray) -> None:
    """Redirects a map's lookups to the panels.

    The rows that fill the last panel are zeros, as a lookup past the end must be.
    """
    (count, k_size, columns), dtype = panels.shape, table.dtype
    with ir.InsertionPoint(op.origin), op.origin.location:
        moved = TensorType((count, columns, k_size), dtype)
        view = Transpose(input=constant(panels), order=(0, 2, 1), types=(moved,)).emit()
        rows = Reshape(input=view, types=(TensorType((count * columns, k_size), dtype),)).emit()
        body = substitute(op.body, lambda x: replace(x, detail=rows) if x.detail == table else None)
        for old, new in zip(op.results, op.but(body=body).emit_all()):
            replace_uses(old, new)


def pack_in_scratch(
    matrix: Buffer,
    batch: Index,
    first: Index,
    sizes: tuple[int, Index],
    target: Memory,
    columns: int,
) -> None:
    """Copies the panel of `matrix[batch, K, N]` from column `first` on. `sizes` are K and N."""
    vectors, (k_size, total) = target.vectors, sizes
    if matrix.at.layout.stride(-1) == 1:
        for k in loop(0, k_size):
            for x in range(0, columns, vectors.lanes):
                value = matrix.load([batch, k, first + x], vectors.mask(total - first - x))
                target.store(k * columns + x, value)
        return
    for at in loop(0, columns, vectors.lanes):
        # A column past the end repeats the last one, and is never stored.
        sources = [minimum(first + at + lane, total - 1) for lane in range(vectors.lanes)]
        for k in loop(0, k_size, vectors.lanes):
            rows = [matrix.load([batch, k, x], vectors.tail_mask(k, k_size), 1) for x in sources]
            for step, value in enumerate(vectors.transpose(rows)):
                target.store((k + step) * columns + at, value)
