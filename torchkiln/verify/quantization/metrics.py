"""Quantization metrics: how close a rounded model's outputs are to the float model's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import dtype_of

Pair = tuple[Sequence[np.ndarray], Sequence[np.ndarray]]  # Ours and the float model's, of a call.
Report = dict[str, dict[str, Any]]  # By output.

# A constant offset carries little, but an output that hardly varies must not be held to nothing.
_WEIGHT_OF_THE_MEAN = 0.1
_LEAST_VOCABULARY = 256


def _are_logits(name: str, array: np.ndarray) -> bool:
    is_likely = "logit" in name or (name == "output" and array.ndim == 2)
    return is_likely and array.shape[-1:] > (1,)


def _items(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Returns a row for each item of the batch, with zeros where `like` is not finite."""
    values = np.where(np.isfinite(like), array.astype(np.float64), 0)
    return values.reshape(len(array) if array.ndim > 1 else 1, -1)


def _cosines(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.where(lengths > 0, (x * y).sum(1) / lengths, (x == y).all(1)))


def _loss(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Returns the root mean square of the error, over the float values' standard deviation."""
    error = np.linalg.norm(ours - theirs) / math.sqrt(ours.size)
    scale = math.hypot(theirs.std(), _WEIGHT_OF_THE_MEAN * theirs.mean())
    return float(min(np.nan_to_num(error / scale, nan=1e9), 1e9) if scale else error != 0)


def _of_floats(name: str, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    items = [(_items(x, y), _items(y, y)) for x, y in pairs]
    ours, theirs = (np.concatenate([x.ravel() for x in side]) for side in zip(*items))
    if (classes := pairs[0][1].shape[-1:]) >= (_LEAST_VOCABULARY,) and "logit" in name:
        # A softmax ignores what a position's logits have in common.
        rows = (side.reshape(-1, *classes) for side in (ours, theirs))
        ours, theirs = ((x - x.mean(1, keepdims=True)).ravel() for x in rows)
    # The cosine of one number with another says nothing, so those count as one vector.
    is_one_number = all(x.shape[1] == 1 for x, _ in items)
    vectors = [(ours[None], theirs[None])] if is_one_number else items
    cosines = np.concatenate([_cosines(*pair) for pair in vectors])
    found = {"loss": _loss(ours, theirs), "is_one_number": is_one_number}
    found |= {"cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}
    if _are_logits(name, pairs[0][0]):
        matches = [np.ravel(x.argmax(-1) == y.argmax(-1)) for x, y in pairs]
        found["top1"] = float(np.concatenate(matches).mean())
    return found


def _comparable(calls: Sequence[Pair], position: int) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = ((ours[position], theirs[position]) for ours, theirs in calls)
    return [(x, y) for x, y in pairs if x.size and x.shape == y.shape]


def quantization_metrics(names: Sequence[str], calls: Iterable[Pair]) -> Report:
    """Returns the metrics of each float output."""
    calls = list(calls)
    named = ((name, _comparable(calls, position)) for position, name in enumerate(names))
    return {name: _of_floats(name, x) for name, x in named if x and dtype_of(x[0][0]).is_float}


def changed_shares(names: Sequence[str], calls: Sequence[Pair]) -> dict[str, float]:
    """Returns the share of each integer output, such as a class, that has changed."""
    named = ((name, _comparable(calls, position)) for position, name in enumerate(names))
    return {
        name: float(np.concatenate([np.ravel(x != y) for x, y in pairs]).mean())
        for name, pairs in named
        if pairs and not dtype_of(pairs[0][0]).is_float
    }
