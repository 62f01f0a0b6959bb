"""Weights files that travel without their large entries, which are drawn from a seed on arrival."""

from pathlib import Path

import numpy as np

from torchkiln.runtime.format.weights import entries

_MOST_KEPT_BYTES = 16 << 10  # Biases, scales and indices stay as they are.


def _large_entries(content: np.ndarray) -> list[np.ndarray]:
    return [entry for entry in entries(content).values() if entry.size > _MOST_KEPT_BYTES]


def hollow(weights: Path) -> None:
    """Replace the file by a small `.npz`."""
    content = np.fromfile(weights, np.uint8)
    for entry in _large_entries(content):
        entry[:] = 0
    np.savez_compressed(weights.with_suffix(".npz"), content=content)
    weights.unlink()


def fill(hollowed: Path, weights: Path, dtype: type = np.float16) -> None:
    content = np.load(hollowed)["content"]
    numbers: np.ndarray = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)
    for entry in _large_entries(content):
        entry[:] = np.resize(numbers.view(np.uint8), entry.size)
    content.tofile(weights)
