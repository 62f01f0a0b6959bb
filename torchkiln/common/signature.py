"""How an entry point is called. The compiler writes this into the file, and the runtime obeys it.

The function in the `.vmfb` takes the inputs, then the state. It returns the outputs, then each
input that it changed, then the flags of its checks, then the state that it changed.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

# A nest of arguments or results, as JSON. Each node has one key:
#   {"tensor": position}   {"constant": value}   {"float": "inf"}   {"size": expression}
#   {"tuple": [nodes]}     {"list": [nodes]}     {"dict": [[key, node], ...]}
Tree = dict[str, Any]

# A call that cannot go on fails with a status whose text has the reason between two of these.
ABORTED = "<kiln>"
# An optional import, which a loop that may never end calls in each turn.
POLL = "kiln.poll"


@dataclass
class TensorSpec:
    name: str
    shape: list[int | str]  # A string is an expression in the size symbols.
    dtype: str

    def __str__(self) -> str:
        sizes = (str(size) if " " not in str(size) else f"({size})" for size in self.shape)
        return f"{'x'.join(sizes) or 'scalar'}:{self.dtype}"


@dataclass
class Symbol:
    """A dynamic size: axis `axis` of input `input` is `scale * symbol + offset`."""

    name: str
    input: int
    axis: int
    scale: int
    offset: int
    minimum: int
    maximum: int | None
    example: int
    label: str | None = None  # The name of its `Dim`.

    @property
    def extents(self) -> tuple[int, int | None]:
        """The least and the greatest size of its axis."""
        low = self.minimum * self.scale + self.offset
        if self.scale < 0:
            return 0 if self.maximum is None else self.maximum * self.scale + self.offset, low
        return low, None if self.maximum is None else self.maximum * self.scale + self.offset


@dataclass
class ShapeGuard:
    """A condition on the size symbols, and the line of the model that needs it."""

    condition: str
    source: str | None


@dataclass
class Parameter:
    name: str
    tree: Tree
    # If the caller may leave it out: the number that fills it, in the first input's shape.
    fill: int | None = None


@dataclass
class Signature:
    name: str
    parameters: list[Parameter]
    result: Tree
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    symbols: list[Symbol] = field(default_factory=list)
    rules: list[ShapeGuard] = field(default_factory=list)
    changed_inputs: list[int] = field(default_factory=list)
    # Positions in the module's list of state tensors.
    state: list[int] = field(default_factory=list)
    changed_state: list[int] = field(default_factory=list)
    # The changed state that is overwritten, such as a KV cache. The rest gets new buffers.
    overwritten_state: list[int] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    dispatches: int = 0
    # Roughly how many operations and bytes a call takes, as expressions in the size symbols.
    work: str = "0"
    memory: str = "0"


def distinct_names(names: Sequence[str]) -> list[str]:
    """Makes names unique by numbering the repeats: `a.0`, then `a.0_2`."""
    taken, found = set(names), dict[str, None]()
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        new = name if name not in found else next(x for x in numbered if x not in taken)
        taken.add(new)
        found[new] = None
    return list(found)
