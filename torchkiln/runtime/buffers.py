"""Host memory that IREE can use in place."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.cpus import CACHE_LINE

# What the compiled code assumes of an input's address. NumPy's own arrays meet it.
INPUT_ALIGNMENT = 16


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
