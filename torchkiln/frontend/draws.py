"""Inputs like the example, at other sizes and with other values."""

from collections.abc import Sequence

import numpy as np


def resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Repeats the example's own values, which are valid ones for the model."""
    if not array.size or not shape:
        return np.resize(array, shape)
    return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape)))]


def redrawn(arrays: Sequence[np.ndarray], seed: int, scale: float = 1) -> list[np.ndarray]:
    """The model may refuse these. `scale` multiplies the floats."""
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        return [
            np.asarray(_like(x, random, scale)).astype(x.dtype) if x.size else x for x in arrays
        ]


def _like(array: np.ndarray, random: np.random.Generator, scale: float) -> np.ndarray:
    if array.dtype.kind == "b":
        return random.random(array.shape) < 0.7
    if array.dtype.kind in "iu":
        low, high = int(array.min()), int(array.max())
        if low == high:  # Bytes are pixels or quantized values. Others may be indices or a mask.
            low, high = (0, 127) if array.itemsize == 1 else sorted((0, low or 1))
        return random.integers(low, high, array.shape, array.dtype, endpoint=True)
    values = array.astype(np.float64)
    usual = np.abs(values) < 1e30  # The rest mask something, and stay.
    mean, spread = (values[usual].mean(), values[usual].std()) if usual.any() else (0, 0)
    drawn = random.normal(mean, spread or abs(mean) or 1, array.shape) * scale
    return np.where(usual, np.abs(drawn) if values.min() > 0 else drawn, values)
