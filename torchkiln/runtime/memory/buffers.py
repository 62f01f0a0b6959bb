"""Host memory that IREE can use in place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from torchkiln.common.cpus import CACHE_LINE

# What the compiled code assumes of an input's address. NumPy's own arrays meet it.
INPUT_ALIGNMENT = 16
_MOST_COMPARED_IN_PAIRS = 12


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned_zeros(shape: Sequence[int], dtype: Any = np.uint8) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def overlapping(arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yields the positions of each pair whose bounds in memory overlap, the lower position
    first.
    """
    if len(arrays) <= _MOST_COMPARED_IN_PAIRS:
        pairs = itertools.combinations(range(len(arrays)), 2)
        yield from ((i, j) for i, j in pairs if np.may_share_memory(arrays[i], arrays[j]))
        return
    reaching: list[tuple[int, int]] = []  # The end and the position of each earlier one.
    for start, end, i in sorted((*byte_bounds(x), i) for i, x in enumerate(arrays) if x.size):
        reaching = [pair for pair in reaching if pair[0] > start]
        yield from ((min(i, j), max(i, j)) for _, j in reaching)
        reaching.append((end, i))


def with_own_memory(results: list[np.ndarray], others: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Copies each result that shares memory with an input, a weight, state or another result.

    IREE returns such a one where it saw no work to do.
    """
    if len(results) == 1:
        is_shared = any(np.may_share_memory(results[0], x) for x in others)
        return [results[0].copy()] if is_shared else results
    shared = {later - len(others) for _, later in overlapping([*others, *results])}
    return [x.copy() if i in shared else x for i, x in enumerate(results)]
