"""What a model keeps in plain Python attributes, which export treats as constants."""

import contextlib
import dis
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from torchkiln.common.errors import KilnError

_MODULES_OWN = frozenset(vars(nn.Module()))
# A model may add hooks at its first call and set a flag that says so. The two are undone together.
_HOOKS = frozenset(name for name in _MODULES_OWN if "hooks" in name)
_MOST_DEPTH = 3  # Of containers and helper objects inside a module.
_MOST_ITEMS = 1000
_MISSING = object()


def refusal_of_memory(name: str) -> KilnError:
    return KilnError(
        f"the model remembers '{name}' from one call to the next in a plain attribute, which "
        "compiling would freeze. Keep it in a torch.nn.Buffer of a fixed shape."
    )


class Change(NamedTuple):
    name: str
    owner: Any
    key: Any
    old: Any
    new: Any


def _slots(value: Any) -> Any:
    """The mutable container that holds its parts, if it has one."""
    if isinstance(value, list | dict):
        return value
    is_helper = not callable(value) and not isinstance(value, torch.Tensor | type(sys))
    return vars(value) if is_helper and hasattr(value, "__dict__") else None


def _entries(slots: Any) -> dict[Any, Any]:
    return dict(slots) if isinstance(slots, dict) else dict(enumerate(slots))


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._saved: dict[int, tuple[str, Any, Any, dict[Any, Any]]] = {}
        for name, module in model.named_modules():
            self._save(name, module, vars(module), 0)

    def _save(self, name: str, owner: Any, slots: Any, depth: int) -> None:
        if slots is None or id(slots) in self._saved or len(slots) > _MOST_ITEMS:
            return
        self._saved[id(slots)] = name, owner, slots, (entries := _entries(slots))
        for key, value in entries.items() if depth < _MOST_DEPTH else ():
            if depth or key not in _MODULES_OWN or key in _HOOKS:
                self._save(f"{name}.{key}".lstrip("."), value, _slots(value), depth + 1)

    def changes(self) -> list[Change]:
        found = []
        for name, owner, slots, before in self._saved.values():
            if not (slots or before):  # Most are a module's empty tables of hooks.
                continue
            after = _entries(slots)
            for key in after.keys() | before.keys():
                old, new = before.get(key, _MISSING), after.get(key, _MISSING)
                if old is not new and not (isinstance(owner, nn.Module) and key in _MODULES_OWN):
                    own_name = name if owner is slots else f"{name}.{key}".lstrip(".")
                    found.append(Change(own_name, owner, key, old, new))
        return found

    def restore(self) -> None:
        changed = {id(change.owner) for change in self.changes()}
        for _, owner, slots, before in self._saved.values():
            if id(owner) in changed:
                slots.clear()
                slots.update(before) if isinstance(slots, dict) else slots.extend(before.values())


@contextlib.contextmanager
def restoring_attributes(model: Any) -> Iterator[None]:
    snapshot = Snapshot(model if isinstance(model, nn.Module) else nn.Module())
    try:
        yield
    finally:
        snapshot.restore()


@contextlib.contextmanager
def noting_changes(model: nn.Module) -> Iterator[list[str]]:
    """The attributes that a call changes, seen before export puts them back."""
    names: list[str] = []
    before: list[Snapshot] = []
    with (
        model.register_forward_pre_hook(lambda *_: before.append(Snapshot(model))),
        model.register_forward_hook(
            lambda *_: names.extend(x.name for x in before.pop().changes())
        ),
    ):
        yield names


def _is_augmented_assignment(frame: FrameType) -> bool:
    """Whether it is reading the target of something like `self.calls += 1`."""
    before = [x.opname for x in dis.get_instructions(frame.f_code) if x.offset < frame.f_lasti]
    return [name for name in before if name != "EXTENDED_ARG"][-1:] == ["COPY"]


@contextlib.contextmanager
def noting_uses(changes: list[Change]) -> Iterator[set[str]]:
    """Which of the attributes of modules have their last value used, other than to update it."""
    watched = {(id(x.owner), x.key): x for x in changes}
    used, updated, thread = set[str](), set[str](), threading.get_ident()

    def read(module: nn.Module, key: str) -> Any:
        value = object.__getattribute__(module, key)
        if (change := watched.get((id(module), key))) and threading.get_ident() == thread:
            if _is_augmented_assignment(sys._getframe(1)):
                updated.update([change.name] if value is change.new else [])
            elif value is change.new or change.name in updated:
                used.add(change.name)
        return value

    with mock.patch.object(nn.Module, "__getattribute__", read, create=True):
        yield used
