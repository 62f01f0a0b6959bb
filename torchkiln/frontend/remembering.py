"""Refusing a model that remembers something in plain attributes. Caches and logs may stay."""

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


def refuse_memory(reference: Reference, changed: Sequence[str]) -> None:
    """`changed` are the attributes that the traced call changed."""
    example = reference.example
    if changed and example is not None and (names := _remembered(reference, example)):
        raise refusal_of_memory(names[0])


def _fresh_calls(reference: Reference, example: Arrays) -> list[tuple[Arrays, Arrays]]:
    """Other inputs where the model takes them, and what each gives as its first call."""

    def call(inputs: Arrays) -> tuple[Arrays, Arrays]:
        with reference.restoring_state():
            return inputs, reference.run(inputs)

    calls = []
    for seed in range(_LATER_CALLS):
        try:
            calls.append(call(redrawn(example, seed)))
        except Exception:
            calls.append(call(example))
    return calls


def _remembered(reference: Reference, example: Arrays) -> list[str]:
    model, later = reference.source.model, _fresh_calls(reference, example)
    with restoring_attributes(model):
        before = Snapshot(model)
        with reference.restoring_buffers():
            reference.run(example)
        for inputs, expected in later:
            changes = _changes_since(before)
            before, earlier = Snapshot(model), sorted({change.name for change in changes})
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
