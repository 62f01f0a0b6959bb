"""Data-dependent (unbacked) sizes.

Each is a symbol, `u0`, `u1`, …, that one op of a call defines.
"""

import math
import operator

from torchkiln.common.expressions import Functions, symbols_in
from torchkiln.ir.program import UnbackedSize, current_program
from torchkiln.ir.ranges import range_of
from torchkiln.ir.sizes import Size, estimate, interpret, larger, smaller, symbol, symbols_of

LEAST = -(1 << 62)  # Of a number that a size is computed from.
MOST_TERMS = 8  # A longer sum gets a symbol of its own, since a kernel can take only so many.
_GUESS = 64  # For a size of which nothing is known.


def new_size(origin: str, low: int = 0, high: int | None = None) -> Size:
    """Returns a symbol that is yet to be defined. A value outside its range will fail the call."""
    program = current_program()
    name = f"u{len(program.sizes.unbacked)}"
    program.sizes.examples[name] = guess = max(low, _GUESS if high is None else min(high, _GUESS))
    program.sizes.unbacked[name], program.sizes.ranges[name] = (
        UnbackedSize(origin, guess),
        (low, high),
    )
    return symbol(name)


def is_awaited(size: Size) -> bool:
    """Returns whether the size is an unbacked symbol that no op has defined yet."""
    found = current_program().sizes.unbacked.get(str(size))
    return found is not None and not found.is_defined


def note_definition(size: Size, most: Size | None = None) -> None:
    """Records that an op defines the size. `most` is an upper bound, which nothing checks."""
    program, name = current_program(), str(size)
    program.sizes.unbacked[name].is_defined = True
    if most is not None:
        program.sizes.unbacked[name].bound = at_bounds(most)
        program.sizes.examples[name] = estimate(most, program.sizes.examples)
        low, high = program.sizes.ranges[name]
        top = min(range_of(most).high, math.inf if high is None else high)
        program.sizes.ranges[name] = low, None if math.isinf(top) else int(top)


def depends_on_values(*sizes: Size) -> bool:
    return any(not symbols_of(size).isdisjoint(current_program().sizes.unbacked) for size in sizes)


def origins_of(expression: str) -> list[str]:
    """Describes where each unbacked size in an expression comes from, for messages."""
    found = current_program().sizes.unbacked
    return [f"{x} is {found[x].origin}" for x in sorted(symbols_in(expression)) if x in found]


def at_bounds(size: Size) -> Size:
    """Replaces each unbacked symbol by its bound: the runtime knows only the inputs' symbols."""
    found = current_program().sizes.unbacked
    operations: Functions = {"floordiv": operator.floordiv, "min": smaller, "max": larger}

    def bound(name: str) -> Size:
        return found[name].bound if name in found else symbol(name)

    return interpret(size, bound, operations) if found else size
