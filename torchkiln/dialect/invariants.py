"""Helpers for op verifiers. A condition that they cannot decide becomes a shape guard."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from torchkiln.ir.ranges import range_of
from torchkiln.ir.sizes import Size

_ASSUMED: ContextVar[list[str] | None] = ContextVar("assumed", default=None)


class InvalidOp(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise InvalidOp(complaint)


def _assume(guard: str) -> bool:
    if (assumed := _ASSUMED.get()) is not None:
        assumed.append(guard)
    return True


def agree(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Returns whether two shapes can be equal."""
    return len(first) == len(second) and all(
        a == b if isinstance(a - b, int) else _assume(f"{a} == {b}") for a, b in zip(first, second)
    )


def at_least(size: Size, bound: int) -> bool:
    """Returns whether `size >= bound` can hold."""
    if isinstance(size, int):
        return size >= bound
    # Verifiers also run where there is no program, and then nothing is collected.
    is_proved = _ASSUMED.get() is None or range_of(size).low >= bound
    return is_proved or _assume(f"{size} >= {bound}")


@contextlib.contextmanager
def assumptions() -> Iterator[list[str]]:
    """Collects the shape guards that verifiers in this block take on trust."""
    assumed: list[str] = []
    token = _ASSUMED.set(assumed)
    try:
        yield assumed
    finally:
        _ASSUMED.reset(token)
