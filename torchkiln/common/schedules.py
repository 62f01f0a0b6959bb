"""How a caller overrides the schedules that the compiler would choose."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple


class Candidate(NamedTuple):
    """One legal way to compute an op: a kernel family's name, and one of its schedules."""

    family: str
    schedule: Hashable

    @property
    def settings(self) -> dict[str, Any]:
        """The family and the schedule's fields, from the weightiest choice to the lightest."""
        return {"family": self.family, **vars(self.schedule)}

    @property
    def takes_in_producer(self) -> bool:
        """Whether its kernel also does the work of the op before it."""
        flags = (self.settings.get(x) for x in ("fuses_prologue", "rematerializes_row"))
        return self.family == "pointwise_depthwise" or any(flags)

    def __str__(self) -> str:
        return f"{self.family}({_settings(self.schedule)})"


# Takes an op's description and its candidates, with the default first. Returns the one to emit.
Picker = Callable[[str, Sequence[Candidate]], Candidate]


class Choice(NamedTuple):
    """The candidate that a compile took for one op."""

    op: str
    candidate: Candidate
    source: str | None
    kernels: tuple[str, ...]  # Those that a call runs for it.


def _settings(schedule: Any) -> str:
    values = ((field.name, getattr(schedule, field.name)) for field in fields(schedule))
    shown = ((name, x) for name, x in values if x is not None and x is not False)
    return ", ".join(name if x is True else f"{name}={_spelled(x)}" for name, x in shown)


def _spelled(value: Any) -> str:
    if is_dataclass(value):
        return f"({_settings(value)})"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
