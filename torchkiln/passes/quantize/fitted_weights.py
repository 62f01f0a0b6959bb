"""4-bit weights that calibration has rounded, and finding those of a layer.

Passes join layers and reorder their outputs, so each row is found by its float values.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FittedWeights:
    """Those of all the layers that share one input."""

    rows: dict[bytes, int]  # By `row_keys`.
    integers: np.ndarray  # With `scales`, as `BlockMatmul` takes them.
    scales: np.ndarray
    input_scales: np.ndarray  # By which each channel of the input must be multiplied.


def row_keys(rows: np.ndarray) -> list[bytes]:
    wide = np.ascontiguousarray(rows, np.float32)
    return [hashlib.sha256(row.data).digest()[:16] for row in wide]


def find(fitted: Sequence[FittedWeights], rows: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Returns the integers, scales and input scales for a layer's float rows."""
    keys = row_keys(rows) if fitted else []
    for group in fitted:
        if all(key in group.rows for key in keys):
            chosen = [group.rows[key] for key in keys]
            return group.integers[chosen], group.scales[chosen], group.input_scales
    return None
