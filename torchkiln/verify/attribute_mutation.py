"""Refusing a model whose results depend on attributes that it mutates. Caches and logs may stay."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchkiln.frontend.export.attributes import (
    MISSING,
    Change,
    Slot,
    Snapshot,
    refusal_of_memory,
    restoring_attributes,
)
from torchkiln.verify.random_inputs import redrawn
from torchkiln.verify.reference import Arrays, Reference
from torchkiln.verify.taint import first_used
from torchkiln.verify.tolerance import all_agree

_LATER_CALLS = 2
_NUMBERS = (bool, int, float)


def refuse_memory(reference: Reference, changed: Sequence[str]) -> None:
    """Raises if one call's attributes affect the next.

    `changed` are those that the traced call changed.
    """
    example, model = reference.example, reference.source.model
    if example is None or not isinstance(model, torch.nn.Module):
        return
    name = first_used(reference, example, _iterators(Snapshot(model)))
    if name := name or (_remembered(reference, example) if changed else None):
        raise refusal_of_memory(name)


def _iterators(snapshot: Snapshot) -> list[Slot]:
    """Returns the slots that hold iterators, whose advance no snapshot can see."""
    native = (x for x in snapshot.objects if type(x).__module__ in ("builtins", "itertools"))
    return [slot for x in native if isinstance(x, Iterator) for slot in snapshot.slots_holding(x)]


def _fresh_call(reference: Reference, example: Arrays, seed: int) -> tuple[Arrays, Arrays]:
    """Returns other inputs if the model takes them, and what they give as its first call."""
    if reference.accepts(drawn := redrawn(example, seed)):
        example = drawn
    with reference.restoring_state():
        return example, reference.run(example)


def _remembered(reference: Reference, example: Arrays) -> str | None:
    model = reference.source.model
    with restoring_attributes(model) as fresh:
        with reference.restoring_buffers():
            reference.run(example)
        changes = _changes_since(fresh)
        for seed in range(_LATER_CALLS):
            before = Snapshot(model)
            fresh.restore()
            inputs, expected = _fresh_call(reference, example, seed)
            before.restore()
            found = None
            with contextlib.suppress(Exception), reference.restoring_buffers():
                found = reference.run(inputs)
            if found is None or not all_agree(found, expected, reference.tolerances):
                before.restore()
                used = first_used(reference, inputs, _slots_of(changes, before))
                return used or min((x.slot.name for x in changes), default=None)
            earlier, changes = changes, _changes_since(before)
            # It changes nothing yet, but a count may reach a threshold later.
            if used := first_used(reference, inputs, _slots_of(changes, Snapshot(model))):
                return used
            # Plain numbers cannot depend on the values of the inputs, so these are settled.
            if not changes and all(type(x.new) in _NUMBERS for x in earlier):
                break
    return None


def _slots_of(changes: Sequence[Change], now: Snapshot) -> list[Slot]:
    """Returns the changed slots.

    A resized container has changed as a whole, as has an array or a set.
    """
    slots: list[Slot] = []
    for slot, old, new in changes:
        held = slot.holder.held
        is_whole = old is MISSING or new is MISSING or isinstance(held, np.ndarray | set)
        slots += (is_whole and now.slots_holding(held)) or [slot] * (new is not MISSING)
    return slots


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
