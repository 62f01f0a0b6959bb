"""Weights as small integers with scales. Each takes and gives a row for each output."""

import numpy as np

from torchkiln.common.dtypes import BF16
from torchkiln.dialect import BlockMatmul
from torchkiln.passes.quantize.int4_expansion import as_int4

_AT_ONCE = 1 << 16  # Elements, so that the temporaries stay in the cache.
# What a block's largest weight is tried as. Past -8 it is clipped, for finer steps.
_ENDS = np.linspace(-7, -9.5, 11, dtype=np.float32)


def to_int8(
    rows: np.ndarray, taps: int = 1, has_safe_pairs: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 weights and their scales.

    A row is `taps` runs of channels. Safe pairs of channels cannot make `pmaddubsw` saturate.
    """
    *outer, k_size = rows.shape
    rows = rows.reshape(-1, k_size)
    integers, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    count = max(_AT_ONCE // k_size, 1)
    for part in (slice(start, start + count) for start in range(0, len(rows), count)):
        values = rows[part].astype(np.float32)
        largest = np.abs(values).max(1)
        runs = values.reshape(len(values), taps, -1)
        if has_safe_pairs:  # Each of the two may yet gain a step.
            sums = np.abs(runs[..., : runs.shape[-1] - 1 : 2] + runs[..., 1::2])
            largest = np.maximum(largest, sums.max((1, 2), initial=0) * (127 / 126))
        scales[part] = np.where(largest / 127 > 0, largest / 127, 1)
        steps = _keeping_sums(runs / scales[part, None, None])
        integers[part] = steps.clip(-127, 127).reshape(values.shape)
    return integers.reshape(*outer, k_size), scales.reshape(outer)


def _keeping_sums(values: np.ndarray) -> np.ndarray:
    """Rounds so that each window keeps its sum, since neighbouring pixels are much alike."""
    nearest = np.rint(values)
    if values.shape[1] == 1:
        return nearest
    errors = values - nearest
    missing = np.rint(errors.sum(1, keepdims=True))
    ranks = (-errors * np.sign(missing)).argsort(1).argsort(1)
    return nearest + np.sign(missing) * (ranks < np.abs(missing))


def to_int4(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int4 weights and scales as `BlockMatmul` takes them.

    Each block's scale is searched for the least squared error.
    """
    size = BlockMatmul.BLOCK
    integers = np.empty(rows.shape, np.uint8)
    scales = np.empty((len(rows), rows.shape[1] // size), BF16.numpy)
    count = max(_AT_ONCE // rows.shape[1], 1)
    for part in (slice(start, start + count) for start in range(0, len(rows), count)):
        # NumPy reduces much faster across long rows than along short ones.
        blocks = np.ascontiguousarray(rows[part].reshape(-1, size).T, np.float32)
        best = _best_scales(blocks).astype(BF16.numpy)
        scales[part] = best.reshape(-1, scales.shape[1])
        nearest = _nearest(blocks, best.astype(np.float32))
        integers[part] = (nearest + 8).T.reshape(-1, rows.shape[1])
    return as_int4(integers), scales


def _nearest(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    is_usable = np.abs(scales) >= np.finfo(np.float32).tiny
    steps = blocks * np.divide(1, scales, np.zeros_like(scales), where=is_usable)
    return np.rint(steps, steps).clip(-8, 7, steps)


def _best_scales(blocks: np.ndarray) -> np.ndarray:
    high, low = blocks.max(0), blocks.min(0)
    extreme = np.where(high > -low, high, low)
    best, most = np.zeros((2, len(extreme)), np.float32)
    for end in _ENDS:
        integers = _nearest(blocks, extreme / end)
        overlap = np.einsum("ij,ij->j", integers, blocks)
        fitted = overlap / np.maximum(np.einsum("ij,ij->j", integers, integers), 1)
        explained = fitted * overlap  # The block's energy, less its squared error.
        best, most = np.where(explained > most, fitted, best), np.maximum(explained, most)
    return best
