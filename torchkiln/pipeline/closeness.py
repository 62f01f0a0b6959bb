"""How close a quantized model's outputs are to the float model's, in a user's terms."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import dtype_of

Pair = tuple[Sequence[np.ndarray], Sequence[np.ndarray]]  # Ours and the float model's, of a call.


def _cosines(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """One for each item of the batch."""
    count = len(ours) if ours.ndim > 1 else 1
    x, y = (array.reshape(count, -1).astype(np.float64) for array in (ours, theirs))
    x, y = (np.where(np.isfinite(y), array, 0) for array in (x, y))
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.where(lengths > 0, (x * y).sum(1) / lengths, (x == y).all(1)))


def _are_logits(name: str, array: np.ndarray) -> bool:
    is_likely = "logit" in name or (name == "output" and array.ndim == 2)
    return is_likely and array.shape[-1:] > (1,)


def closeness(names: Sequence[str], calls: Iterable[Pair]) -> dict[str, dict[str, Any]]:
    cosines: dict[str, list[float]] = {}
    matches: dict[str, list[bool]] = {}
    for results in calls:
        for name, ours, theirs in zip(names, *results):
            if dtype_of(ours).is_float and ours.size and ours.shape == theirs.shape:
                cosines.setdefault(name, []).extend(_cosines(ours, theirs))
                if _are_logits(name, ours):
                    same = ours.argmax(-1) == theirs.argmax(-1)
                    matches.setdefault(name, []).extend(np.ravel(same))
    return {
        name: {"cosine": float(np.mean(own)), "least_cosine": float(min(own))}
        | ({"top1": float(np.mean(matches[name]))} if name in matches else {})
        for name, own in cosines.items()
    }
