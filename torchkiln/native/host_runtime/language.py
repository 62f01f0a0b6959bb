"""The subset of Python that the host runtime is written in. It is C with Python's syntax.

- Every value is one 64-bit word. `None` is zero, and a string is the address of its text.
- A dataclass is a struct, and a variable or field of that type is its address.
- `list[T]` is the address of an array. It has no length, and no index is checked.
- `//` and `%` round toward zero, `>>` shifts in zeros, and arithmetic wraps around.
- The statements are assignments, `if`, `while`, `for` over a `range`, and `return`.
"""

from dataclasses import dataclass
from typing import Annotated, Any

I32 = Annotated[int, "i32"]  # A field or parameter that is a C `int`.
Atomic = Annotated[int, "atomic"]  # A field that threads share. Access is sequentially consistent.
Error = str | None


@dataclass(frozen=True)
class Inline:
    """`Annotated[list[T], Inline(n)]` is an array that lies inside its struct."""

    count: int


@dataclass(frozen=True)
class External:
    """A function of the C library."""

    name: str
    returns_int: bool = False  # Rather than a whole word.
    fixed_parameters: int | None = None  # If it takes any number after those.

    def __call__(self, *arguments: object) -> Any:
        raise TypeError("only a library can run this")


class Intrinsic(External):
    """A function that the compiler knows."""


@dataclass(frozen=True)
class Global:
    symbol: str
    type: type


def global_struct(symbol: str, struct: type) -> Any:
    return Global(symbol, struct)


address_of = Intrinsic("address_of")  # (a field or an element)
assembly = Intrinsic("assembly")  # (text, constraints, *operands)
call_address = Intrinsic("call_address")  # (function, *arguments)
fetch_add = Intrinsic("fetch_add")  # (an atomic field, amount)
size_of = Intrinsic("size_of")  # (a struct's class)
stack_bytes = Intrinsic("stack_bytes")  # (count): memory that lasts until the function returns.
word = Intrinsic("word")  # (value): the same bits, with no type.
