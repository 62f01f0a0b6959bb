"""Helpers for the rewrites that store a layer's weights as integers."""

from collections.abc import Callable, Hashable

import numpy as np

from torchkiln.common.spilling import release
from torchkiln.dialect import Fused, build
from torchkiln.dialect.scalar import ACCUMULATOR, Scalar, read, substitute
from torchkiln.ir.constants import constant
from torchkiln.ir.program import current_program


def once(key: Hashable, rows: np.ndarray, make: Callable[[], tuple[np.ndarray, ...]]) -> tuple:
    """Caches `make` by the weights' memory, which entry points share, as do a tied head and its
    embedding.
    """
    memo, place = current_program().rewriter.memo, rows.__array_interface__["data"][0]
    key = (key, place, rows.shape, rows.strides)
    if key not in memo:
        memo[key] = rows, make()  # While it holds the rows, no others can take their place.
    release()
    return memo[key][1]


def column_values(op: Fused, values: np.ndarray) -> Callable[[int], Scalar]:
    """Returns a function that reads one of `values` for each output, given the part that it
    belongs to.
    """
    whole, count = constant(values), op.type.shape[-1]
    return lambda part: read(build.narrow(whole, 0, part * count, count))


def with_accumulators(epilogue: Scalar, total: Callable[[int], Scalar]) -> Scalar:
    """Returns the epilogue with `total(part)` in place of each accumulator."""
    return substitute(
        [epilogue], lambda x: total(x.detail).to(x.dtype) if x.op == ACCUMULATOR else None
    )[0]
