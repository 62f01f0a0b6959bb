"""Weights rearranged into the panels that a tile reads in order."""

import numpy as np

from torchkiln.dialect import build
from torchkiln.dialect.scalar import indices, lookup, select
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.sizes import ceil_div, divide_exactly
from torchkiln.ir.tensor import Tensor


def pack_array(matrix: np.ndarray, columns: int, parts: int = 1) -> np.ndarray:
    """`[..., depth, parts * n]` as `[..., panels, depth, columns]`, padded with zeros."""
    *batch, depth, total = matrix.shape
    length, each = total // parts, columns // parts
    panels = -(-length // each)
    packed = np.zeros((*batch, panels, depth, parts, each), matrix.dtype)
    for panel in range(panels):
        for part in range(parts):
            start = part * length + panel * each
            piece = matrix[..., start : min(start + each, (part + 1) * length)]
            packed[..., panel, :, part, : piece.shape[-1]] = piece
    return packed.reshape(*batch, panels, depth, columns)


def pack(matrix: Tensor, columns: int, parts: int = 1) -> Tensor:
    """As `pack_array`: now for a constant, and in a dispatch of its own for anything else."""
    if array_of(matrix) is not None:
        return derive(("pack", columns, parts), [matrix], lambda x: pack_array(x, columns, parts))
    *batch, depth, total = matrix.shape
    if parts == 1 and (panels := divide_exactly(total, columns)) is not None:
        split = build.reshape(matrix, (*batch, depth, panels, columns))
        return build.copy(build.move_axis(split, -2, -3))
    length, each = total // parts, columns // parts
    shape = (*batch, ceil_div(length, each), depth, parts, each)
    *at, panel, row, part, lane = indices(shape)
    column = lane + panel * each
    value = lookup(matrix, [*at, row, column + part * length])
    value = select(column < length, value, 0) if parts > 1 else value
    return build.reshape(build.compute(shape, value, "pack"), (*shape[:-2], columns))
