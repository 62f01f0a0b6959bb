"""Snapshots of what a model keeps in plain Python objects, which export treats as constants."""

import contextlib
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchkiln.common.errors import KilnError

_MODULES_OWN = frozenset(vars(nn.Module()))
# A model may add hooks at its first call and set a flag that says so. The two are undone together.
_HOOKS = frozenset(name for name in _MODULES_OWN if "hooks" in name)
_MOST_ITEMS = 1000  # A larger container is saved, but not what its items hold.
_FOREIGN = sys.stdlib_module_names | {"torch", "numpy", "torchkiln"}
MISSING = object()
Entries = dict[Any, Any]


def refusal_of_memory(name: str) -> KilnError:
    return KilnError(
        f"the model remembers '{name}' from one call to the next in a plain attribute, which "
        "compiling would freeze. Keep it in a torch.nn.Buffer of a fixed shape."
    )


class Holder:
    """Something that holds values under keys. This one is a dict, or an object's `__dict__`."""

    has_names = True  # Whether a key adds to the name of a value.

    def __init__(self, held: Any) -> None:
        self.held = held

    def entries(self) -> Entries:
        return dict(self.held)

    def assign(self, entries: Entries) -> None:
        self.held.clear()
        for key, value in entries.items():
            self.held[key] = value


class _Items(Holder):
    has_names = False

    def entries(self) -> Entries:
        return dict(enumerate(self.held))

    def assign(self, entries: Entries) -> None:
        self.held.clear()
        (self.held.update if isinstance(self.held, set) else self.held.extend)(entries.values())


class _Array(Holder):
    has_names = False

    def entries(self) -> Entries:
        return {None: sys.intern(self.held.tobytes().hex())}

    def assign(self, entries: Entries) -> None:
        self.held.flat = np.frombuffer(bytes.fromhex(entries[None]), self.held.dtype)


class _Attributes(Holder):
    """Some attributes of a class, of an object with `__slots__`, or of a closure's cell."""

    def __init__(self, held: Any, names: Iterable[str]) -> None:
        self.held, self._names = held, list(names)
        self.has_names = not isinstance(held, CellType)

    def entries(self) -> Entries:
        found = {}
        for name in self._names:
            with contextlib.suppress(AttributeError, ValueError):  # It is not set.
                found[name] = getattr(self.held, name)
        return found

    def assign(self, entries: Entries) -> None:
        for name in self.entries().keys() - entries.keys():
            delattr(self.held, name)
        for name, value in entries.items():
            setattr(self.held, name, value)


class _Globals(Holder):
    """The globals that one function names. Other code owns the rest."""

    def __init__(self, function: FunctionType) -> None:
        self.held, self._names = function.__globals__, _names_in(function.__code__)

    def entries(self) -> Entries:
        return {name: self.held[name] for name in self._names if name in self.held}

    def assign(self, entries: Entries) -> None:
        self.held.update(entries)


def _names_in(code: CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return [*code.co_names, *(name for x in inner for name in _names_in(x))]


def _is_foreign(kind: Any) -> bool:
    return str(kind.__module__).partition(".")[0] in _FOREIGN


def _is_installed(kind: Any) -> bool:
    """Returns whether a class or function is a library's, whose globals are not ours to watch."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return _is_foreign(kind) or "site-packages" in file or "dist-packages" in file


def _holders_of(value: Any) -> Iterator[Holder]:
    if isinstance(value, dict):
        yield Holder(value)
    elif isinstance(value, list | deque | set):
        yield _Items(value)
    elif isinstance(value, np.ndarray):
        is_plain = value.size <= _MOST_ITEMS and value.flags.writeable and not value.dtype.hasobject
        yield from [_Array(value)] * is_plain
    elif isinstance(value, CellType):
        yield _Attributes(value, ["cell_contents"])
    elif isinstance(value, FunctionType | type):
        if not _is_installed(value):
            own = (k for k, x in vars(value).items() if k[:2] != "__" and not hasattr(x, "__get__"))
            yield _Attributes(value, own)
            yield from [_Globals(value)] if isinstance(value, FunctionType) else ()
    elif isinstance(value, nn.Module | SimpleNamespace) or not (
        isinstance(value, torch.Tensor) or _is_foreign(type(value))
    ):
        yield from [Holder(vars(value))] if hasattr(value, "__dict__") else ()
        slots = [vars(kind).get("__slots__", ()) for kind in type(value).__mro__]
        if names := [x for own in slots for x in ([own] if isinstance(own, str) else own)]:
            yield _Attributes(value, (x for x in names if x[:2] != "__"))


def _links_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a value refers to in ways that cannot be changed."""
    if isinstance(value, tuple):
        yield from ((name, item) for item in value[:_MOST_ITEMS])
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, FunctionType):
        if not _is_installed(value):
            yield from zip(value.__code__.co_freevars, value.__closure__ or ())
            yield name, value.__defaults__
    elif isinstance(value, type):
        if not _is_installed(value):
            # A constructor does not run in a call.
            methods = (x for key, x in vars(value).items() if key != "__init__")
            methods = (getattr(x, "fget", getattr(x, "__func__", x)) for x in methods)
            yield from ((value.__name__, x) for x in methods if callable(x))
            yield from ((base.__name__, base) for base in value.__bases__)
    elif not _is_foreign(type(value)):
        yield type(value).__name__, type(value)


class Slot(NamedTuple):
    name: str
    holder: Holder
    key: Any

    def put(self, value: Any) -> None:
        self.holder.assign(self.holder.entries() | {self.key: value})


class Change(NamedTuple):
    slot: Slot
    old: Any
    new: Any


def _slot(name: str, holder: Holder, key: Any) -> Slot:
    if isinstance(holder, _Globals):
        return Slot(key, holder, key)
    return Slot(f"{name}.{key}".lstrip(".") if holder.has_names else name, holder, key)


class Snapshot:
    """A record of all that a model can reach: helper objects, containers, closures and globals."""

    def __init__(self, model: nn.Module) -> None:
        self._saved: list[tuple[str, Holder, Entries]] = []
        self._reached: dict[int, Any] = {}
        waiting: deque[tuple[str, Any]] = deque(model.named_modules())
        while waiting:
            name, value = waiting.popleft()
            if isinstance(value, int | float | str | None) or id(value) in self._reached:
                continue
            self._reached[id(value)] = value
            waiting += _links_of(name, value)
            hidden = _MODULES_OWN - _HOOKS - {"_modules"} if isinstance(value, nn.Module) else ()
            for holder in _holders_of(value):
                self._saved.append((name, holder, entries := holder.entries()))
                shown = entries.items() if len(entries) <= _MOST_ITEMS else ()
                waiting += ((_slot(name, holder, k).name, x) for k, x in shown if k not in hidden)

    @property
    def objects(self) -> Iterable[Any]:
        return self._reached.values()

    def slots_holding(self, value: Any) -> list[Slot]:
        return [
            _slot(name, holder, key)
            for name, holder, entries in self._saved
            for key, held in entries.items()
            if held is value
        ]

    def _changed(self) -> Iterator[tuple[str, Holder, Entries, Entries]]:
        for name, holder, before in self._saved:
            after = holder.entries()
            is_alike = after.keys() == before.keys()
            if not (is_alike and all(map(operator.is_, after.values(), before.values()))):
                yield name, holder, before, after

    def changes(self) -> list[Change]:
        found = []
        for name, holder, before, after in self._changed():
            for key in before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if old is not new and key not in _MODULES_OWN:
                    found.append(Change(_slot(name, holder, key), old, new))
        return found

    def restore(self) -> None:
        for _, holder, before, _ in list(self._changed()):
            holder.assign(before)


@contextlib.contextmanager
def restoring_attributes(model: Any) -> Iterator[Snapshot]:
    snapshot = Snapshot(model if isinstance(model, nn.Module) else nn.Module())
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextlib.contextmanager
def clearing_caches(snapshot: Snapshot) -> Iterator[None]:
    """Clears each `functools.lru_cache` that tracing added to, or eager would get its fake
    tensors.
    """
    caches = [x for x in snapshot.objects if hasattr(type(x), "cache_clear")]
    misses = [cache.cache_info().misses for cache in caches]
    try:
        yield
    finally:
        for cache, before in zip(caches, misses):
            if cache.cache_info().misses != before:
                cache.cache_clear()


@contextlib.contextmanager
def noting_changes(model: nn.Module) -> Iterator[list[str]]:
    """Collects the names of the attributes that a call changes, before export puts them back."""
    names: list[str] = []
    before: list[Snapshot] = []
    with (
        model.register_forward_pre_hook(lambda *_: before.append(Snapshot(model))),
        model.register_forward_hook(
            lambda *_: names.extend(x.slot.name for x in before.pop().changes())
        ),
    ):
        yield names
