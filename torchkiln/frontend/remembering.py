"""Refusing a model that remembers something in plain attributes. Caches and logs may stay."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchkiln.frontend.attributes import (
    Change,
    Snapshot,
    noting_uses,
    refusal_of_memory,
    restoring_attributes,
)
from torchkiln.frontend.draws import redrawn
from torchkiln.frontend.reference import Reference
from torchkiln.runtime.agreement import error_of

Arrays = list[np.ndarray]

_LATER_CALLS = 2
_NUMBERS = (bool, int, float)


def refuse_memory(reference: Reference, changed: Sequence[str]) -> None:
    """`changed` are the attributes that the traced call changed."""
    example = reference.example
    if changed and example is not None and (names := _remembered(reference, example)):
        raise refusal_of_memory(names[0])


def _fresh_call(reference: Reference, example: Arrays, seed: int) -> tuple[Arrays, Arrays]:
    """Other inputs if the model takes them, and what they give as its first call."""
    with contextlib.suppress(Exception), reference.restoring_state():
        return (drawn := redrawn(example, seed)), reference.run(drawn)
    with reference.restoring_state():
        return example, reference.run(example)


def _remembered(reference: Reference, example: Arrays) -> list[str]:
    model = reference.source.model
    fresh = before = Snapshot(model)
    with restoring_attributes(model):
        with reference.restoring_buffers():
            reference.run(example)
        for seed in range(_LATER_CALLS):
            changes = _changes_since(before)
            before, earlier = Snapshot(model), sorted({change.name for change in changes})
            fresh.restore()
            inputs, expected = _fresh_call(reference, example, seed)
            before.restore()
            try:
                with reference.restoring_buffers(), noting_uses(changes) as used:
                    found = reference.run(inputs)
            except Exception:
                return earlier
            errors = map(error_of, found, expected)
            if len(found) != len(expected) or any(map(np.greater, errors, reference.tolerances)):
                return sorted(used) or earlier
            # It changes nothing yet, but a count may reach a threshold later.
            if counting := sorted(used & {change.name for change in _changes_since(before)}):
                return counting
            # Plain numbers cannot depend on the values of the inputs, so these are settled.
            if not _changes_since(before) and all(type(x.new) in _NUMBERS for x in changes):
                break
    return []


def _changes_since(snapshot: Snapshot) -> list[Change]:
    return [change for change in snapshot.changes() if not _is_same(change.old, change.new)]


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return old.dtype == new.dtype and torch.equal(old, new)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (
        isinstance(old, int | float | str) and type(new) is type(old) and old == new
    )
