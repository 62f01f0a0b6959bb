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

_CALLS = 3


def refuse_memory(reference: Reference, changed: Sequence[str]) -> None:
    """`changed` are the attributes that the traced call changed."""
    example = reference.example
    if changed and example is not None and (names := _remembered(reference, example)):
        raise refusal_of_memory(names[0])


def _remembered(reference: Reference, example: list[np.ndarray]) -> list[str]:
    drawn = (redrawn(example, seed) for seed in range(_CALLS - 1))
    calls = [example, *(inputs if reference.accepts(inputs) else example for inputs in drawn)]
    fresh = []
    for inputs in calls:
        with reference.restoring_state():
            fresh.append(reference.run(inputs))
    model, changes = reference.source.model, list[Change]()
    with restoring_attributes(model):
        for inputs, expected in zip(calls, fresh):
            before, earlier = Snapshot(model), sorted({change.name for change in changes})
            try:
                with reference.restoring_buffers(), noting_uses(changes) as used:
                    found = reference.run(inputs)
            except Exception:
                return earlier
            errors = map(error_of, found, expected)
            if len(found) != len(expected) or any(map(np.greater, errors, reference.tolerances)):
                return sorted(used) or earlier
            changes = [x for x in before.changes() if not _is_same(x.old, x.new)]
            # It changes nothing yet, but a count may reach a threshold later.
            if counting := sorted(used & {change.name for change in changes}):
                return counting
    return []


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return old.dtype == new.dtype and torch.equal(old, new)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (
        isinstance(old, int | float | str) and type(new) is type(old) and old == new
    )
