"""Sizes that depend on values. Each is a symbol, `u0`, `u1`, …, that one op of a call defines."""

import math
import operator

from torchkiln.common.expressions import Functions, symbols_in
from torchkiln.ir.program import FoundSize, current_program
from torchkiln.ir.ranges import range_of
from torchkiln.ir.sizes import Size, estimate, interpret, larger, smaller, symbol, symbols_of

LEAST = -(1 << 62)  # Of a number that a size is computed from.
MOST_TERMS = 8  # A longer sum gets a symbol of its own, since a kernel can take only so many.
_GUESS = 64  # For a size of which nothing is known.


def new_size(origin: str, low: int = 0, high: int | None = None) -> Size:
    """A symbol that is yet to be defined. A value outside its range will fail the call."""
    program = current_program()
    name = f"u{len(program.found)}"
    program.examples[name] = guess = max(low, _GUESS if high is None else min(high, _GUESS))
    program.found[name], program.ranges[name] = FoundSize(origin, guess), (low, high)
    return symbol(name)


def is_awaited(size: Size) -> bool:
    """Whether it is such a symbol, and no op has defined it."""
    found = current_program().found.get(str(size))
    return found is not None and not found.is_defined


def note_definition(size: Size, most: Size | None = None) -> None:
    """`most` is a promise, which nothing checks."""
    program, name = current_program(), str(size)
    program.found[name].is_defined = True
    if most is not None:
        program.found[name].bound = at_bounds(most)
        program.examples[name] = estimate(most, program.examples)
        low, high = program.ranges[name]
        top = min(range_of(most).high, math.inf if high is None else high)
        program.ranges[name] = low, None if math.isinf(top) else int(top)


def depends_on_values(*sizes: Size) -> bool:
    return any(not symbols_of(size).isdisjoint(current_program().found) for size in sizes)


def origins_of(expression: str) -> list[str]:
    """What each of its found sizes is, for people."""
    found = current_program().found
    return [f"{x} is {found[x].origin}" for x in sorted(symbols_in(expression)) if x in found]


def at_bounds(size: Size) -> Size:
    """In the inputs' symbols alone, which are all that the runtime knows before a call."""
    found = current_program().found
    operations: Functions = {"floordiv": operator.floordiv, "min": smaller, "max": larger}

    def bound(name: str) -> Size:
        return found[name].bound if name in found else symbol(name)

    return interpret(size, bound, operations) if found else size
