"""Tensor sizes: integers, or polynomials in the symbols that stand for dynamic input sizes."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, overload

from torchkiln.common.expressions import Functions, evaluate

_LONGEST_AXIS, _HUGE = 1 << 44, 1 << 60  # No target holds a tensor of more bytes than the first.


@dataclass(frozen=True, order=True)
class _Atom:
    """A symbol, or an operation that polynomials cannot express."""

    text: str
    operation: str | None = field(default=None, compare=False)  # floordiv, min or max.
    operands: tuple[Size, ...] = field(default=(), compare=False)


_Monomial = tuple[_Atom, ...]


@dataclass(frozen=True)
class Dynamic:
    """A size known at run time. Equal polynomials are equal sizes; unequal ones may be too."""

    terms: tuple[tuple[_Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _sum((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        def spell(atoms: _Monomial, factor: int) -> str:
            texts = [atom.text for atom in atoms]
            return "*".join(texts if factor == 1 and texts else [str(factor), *texts])

        return " + ".join(spell(*term) for term in self.terms).replace("+ -", "- ")


Size = int | Dynamic
Shape = tuple[Size, ...]


def _terms(size: Size) -> tuple[tuple[_Monomial, int], ...]:
    return size.terms if isinstance(size, Dynamic) else (((), size),) if size else ()


def _sum(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    totals: Counter[_Monomial] = Counter()
    for atoms, factor in terms:
        totals[atoms] += factor
    kept = sorted((term for term in totals.items() if term[1]), key=lambda t: (-len(t[0]), t[0]))
    return Dynamic(tuple(kept)) if any(atoms for atoms, _ in kept) else totals[()]


def _atom(text: str, operation: str | None = None, *operands: Size) -> Dynamic:
    return Dynamic((((_Atom(text, operation, operands),), 1),))


def symbol(name: str) -> Dynamic:
    return _atom(name)


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """Returns the quotient, if polynomial division leaves no remainder."""
    if divisor == 0:
        return None
    lead_atoms, lead_factor = _terms(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        atoms, factor = _terms(dividend)[0]
        if factor % lead_factor or Counter(lead_atoms) - Counter(atoms):
            return None
        rest = tuple(sorted((Counter(atoms) - Counter(lead_atoms)).elements()))
        term = _sum([(rest, factor // lead_factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if (exact := divide_exactly(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int) or divisor <= 0:
        return _atom(f"(({dividend})//({divisor}))", "floordiv", dividend, divisor)
    # One spelling for each quotient, so that sizes reached by different routes compare equal.
    whole = _sum((atoms, factor // divisor) for atoms, factor in _terms(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(factor for atoms, factor in rest.terms if atoms))
    if common > 1:
        return whole + _sum((a, factor // common) for a, factor in rest.terms) // (
            divisor // common
        )
    atoms, factor = rest.terms[0]
    if factor == 1 and len(atoms) == 1 and atoms[0].operation == "floordiv":
        inner, inner_divisor = atoms[0].operands
        if isinstance(inner_divisor, int) and inner_divisor > 0:
            others = _sum(rest.terms[1:])
            return whole + (inner + others * inner_divisor) // (inner_divisor * divisor)
    return whole + _atom(f"(({rest})//{divisor})", "floordiv", rest, divisor)


def _largest_magnitude(size: Size) -> float:
    """Bounds a size by the longest axis that an input can have."""

    def of_atom(atom: _Atom) -> float:
        if atom.operation:
            return max(map(_largest_magnitude, atom.operands))
        return _LONGEST_AXIS if re.fullmatch(r"s\d+", atom.text) else math.inf

    return sum(math.prod(map(of_atom, atoms), start=abs(n)) for atoms, n in _terms(size))


def _constant_beyond_sizes(size: Size) -> int:
    """Returns the constant term, if it dwarfs the rest, as the end of `x[:sys.maxsize]` does."""
    constant = dict(_terms(size)).get((), 0)
    return constant if abs(constant) >= _HUGE > _largest_magnitude(size - constant) else 0


def _extremum(choose: Callable[..., int], *sizes: Size) -> Size:
    gaps = [size - sizes[0] for size in sizes]
    if all(isinstance(gap, int) for gap in gaps):
        return sizes[0] + choose(gaps)
    if len(sizes) == 2 and (lead := _constant_beyond_sizes(gaps[1])):
        return sizes[choose(0, lead) != 0]
    name, ordered = choose.__name__, sorted(sizes, key=str)
    return _atom(f"{name}({', '.join(map(str, ordered))})", name, *ordered)


def smaller(*sizes: Size) -> Size:
    return _extremum(min, *sizes)


def larger(*sizes: Size) -> Size:
    return _extremum(max, *sizes)


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: Size) -> Size: ...
def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def largest_divisor(size: Size, limit: int, least: int = 1) -> int | None:
    candidates = range(min(size, limit), least - 1, -1) if isinstance(size, int) else ()
    return next((divisor for divisor in candidates if size % divisor == 0), None)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(lambda a, b: a * b, sizes, _ONE)


def static(shape: Iterable[Size]) -> tuple[int, ...] | None:
    sizes = tuple(shape)
    known = tuple(size for size in sizes if isinstance(size, int))
    return known if len(known) == len(sizes) else None


@functools.lru_cache(maxsize=4096)
def monomials(size: Size) -> list[tuple[int, tuple[Size, ...]]]:
    """Returns each term's coefficient and the symbols, quotients and extrema that it multiplies."""
    return [(n, tuple(Dynamic((((x,), 1),)) for x in atoms)) for atoms, n in _terms(size)]


def parse_size(text: str) -> Size:
    return evaluate(text, symbol, {"min": smaller, "max": larger})


def interpret(size: Size, symbol: Callable[[str], Any], operations: Functions) -> Any:
    """Computes a size from what `symbol` returns, with these `floordiv`, `min` and `max`."""

    def value_of(atom: _Atom) -> Any:
        if atom.operation is None:
            return symbol(atom.text)
        return operations[atom.operation](
            *(interpret(x, symbol, operations) for x in atom.operands)
        )

    return sum(math.prod(map(value_of, atoms), start=factor) for atoms, factor in _terms(size))


def largest_constant(size: Size) -> int:
    inner = (x for atoms, _ in _terms(size) for atom in atoms for x in atom.operands)
    return max([0, *(abs(n) for _, n in _terms(size)), *map(largest_constant, inner)])


def symbols_of(size: Size) -> set[str]:
    atoms = [atom for atoms, _ in _terms(size) for atom in atoms]
    inner = (symbols_of(operand) for atom in atoms for operand in atom.operands)
    return {atom.text for atom in atoms if atom.operation is None}.union(*inner)


def estimate(size: Size, examples: Mapping[str, int]) -> int:
    """Returns the size for the example inputs. It guides schedules, never results."""
    if isinstance(size, int):
        return size
    return interpret(size, lambda name: examples.get(name, 64), _ON_INTEGERS)


_ONE: Size = 1
_ON_INTEGERS: Functions = {"floordiv": operator.floordiv, "min": min, "max": max}
