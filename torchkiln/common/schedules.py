"""How a caller overrides the schedules that the compiler would choose."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple


class Candidate(NamedTuple):
    """One legal way to compute an op: a kernel family's name, and one of its schedules."""

    family: str
    schedule: Hashable

    def __str__(self) -> str:
        return f"{self.family}({_settings(self.schedule)})"


# Takes all of an op's candidates, with the default first, and returns the one to emit.
Picker = Callable[[Sequence[Candidate]], Candidate]


def _settings(schedule: Any) -> str:
    values = ((field.name, getattr(schedule, field.name)) for field in fields(schedule))
    shown = ((name, x) for name, x in values if x is not None and x is not False)
    return ", ".join(name if x is True else f"{name}={_spelled(x)}" for name, x in shown)


def _spelled(value: Any) -> str:
    if is_dataclass(value):
        return f"({_settings(value)})"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
