"""The sizes at which verification calls a module, the most telling first."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

from torchkiln.common.errors import KilnError
from torchkiln.common.shapes import bind_symbols, shapes_of
from torchkiln.common.signature import Signature, Symbol

Sizes = dict[str, int]

_MOST_CANDIDATES = 64
_TILE_EDGES = (8, 16, 32, 64, 128)


def _first_allowed(signature: Signature, candidates: Iterable[Sizes]) -> Iterator[Sizes]:
    for sizes in itertools.islice(candidates, _MOST_CANDIDATES):
        with contextlib.suppress(KilnError):
            yield bind_symbols(signature, shapes_of(signature.inputs, sizes))
            return


def _from(signature: Signature, example: Sizes, symbol: Symbol, start: int) -> Iterator[Sizes]:
    """Yields the sizes with one symbol at the first value from `start` that the guards allow."""
    values = itertools.count(max(start, symbol.minimum))
    return _first_allowed(signature, (example | {symbol.name: value} for value in values))


def essential_sizes(signature: Signature, example: Sizes) -> Iterator[Sizes]:
    """Yields each symbol alone at its least and at 1; all of them small; all of them larger."""
    for symbol, start in itertools.product(signature.symbols, (0, 1)):
        yield from _from(signature, example, symbol, start)
    smaller = (
        {x.name: min(max(x.minimum, 1) + n, example[x.name]) for x in signature.symbols}
        for n in itertools.count()
    )
    larger = (
        {
            x.name: int(min(example[x.name] + n + i * stagger, x.maximum or math.inf))
            for i, x in enumerate(signature.symbols)
        }
        for n in itertools.count(1)
        for stagger in (1, 0)  # Unequal sizes show more, but guards may tie them.
    )
    yield from _first_allowed(signature, smaller)
    yield from _first_allowed(signature, larger)


def further_sizes(signature: Signature, example: Sizes) -> Iterator[Sizes]:
    """Yields each symbol alone, at both parities and on each side of the edge of a tile."""
    for step, symbol in itertools.product((-1, 1), signature.symbols):
        yield from _from(signature, example, symbol, example[symbol.name] + step)
    edges = [2, 3, 4, 5, *(edge + step for edge in _TILE_EDGES for step in (0, 1, -1))]
    for start, symbol in itertools.product(edges, signature.symbols):
        # Far past the example, a call could take much more time and memory.
        if start <= max(2 * example[symbol.name], _TILE_EDGES[1] + 1):
            yield from _from(signature, example, symbol, start)
