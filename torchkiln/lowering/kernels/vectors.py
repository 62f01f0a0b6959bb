"""Evaluating formulas on vector registers.

Kernels compute with the same `Scalar` formulas as the dialect. Here a value stands for a whole
register, or for one number if it is the same in every lane.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, vector

from torchkiln.analysis.subnormals import is_absorbed
from torchkiln.common.cpus import Masks
from torchkiln.common.dtypes import BF16, BOOL, I32, I64, DType
from torchkiln.dialect.regions import build_scalar
from torchkiln.dialect.scalar import CONSTANT, SSA, Scalar, combine, number, walk
from torchkiln.ir.builder import parse_type, scalar_constant
from torchkiln.ir.index import Index, minimum, to_integer
from torchkiln.ir.sizes import Size
from torchkiln.lowering import maths
from torchkiln.lowering.kernels.expansions import expansion

Resolver = Callable[[Scalar, list[Scalar]], Scalar | None]
Known = Mapping[Scalar, Scalar]
NOTHING: Known = MappingProxyType({})
Mask = Scalar | None  # None is every lane.


@dataclass(frozen=True)
class _Register:
    value: ir.Value
    is_vector: bool
    # For an integer that counts up by one from lane to lane, its value in lane 0.
    first: Scalar | None = None


def wrap(value: ir.Value, dtype: DType) -> Scalar:
    return Scalar(SSA, (), dtype, _Register(value, isinstance(value.type, ir.VectorType)))


def integer(index: Index, dtype: DType = I64) -> Scalar:
    return (
        number(index, dtype)
        if isinstance(index, int)
        else wrap(to_integer(index, dtype.mlir), dtype)
    )


def is_uniform(value: Scalar) -> bool:
    return value.op == CONSTANT or not value.detail.is_vector


def first_lane(value: Scalar) -> Scalar | None:
    return value.detail.first if value.op == SSA else None


def held_as(dtype: DType) -> str:
    return "i16" if dtype is BF16 else dtype.mlir


class Vectors:
    _FUNCTIONS = maths.FOR_CPU
    GATHERS_BY_LANE = True  # On a CPU, IREE turns a gather into a branch and a load for each lane.

    def __init__(self, lanes: int, masks: Masks = "all", *, by_lane: bool = False) -> None:
        self.lanes, self.masks, self.by_lane = lanes, masks, by_lane

    def type(self, dtype: DType) -> ir.Type:
        return parse_type(f"vector<{self.lanes}x{held_as(dtype)}>")

    def divides(self, size: Size) -> bool:
        """Returns whether `size` is known to be a whole number of vectors."""
        return size % self.lanes == 0

    def evaluate(
        self,
        roots: Sequence[Scalar],
        known: Known = NOTHING,
        resolve: Resolver | None = None,
    ) -> list[Scalar]:
        """Inserts the ops of formulas.

        `known` and `resolve` supply the leaves that need context.
        """
        return self.evaluate_each(roots, [(known, resolve)])[0]

    def evaluate_each(
        self, roots: Sequence[Scalar], cases: Sequence[tuple[Known, Resolver | None]]
    ) -> list[list[Scalar]]:
        """Evaluates several cases, interleaved op by op, since a CPU cannot overlap long chains
        by itself.
        """
        values = [dict(known) for known, _ in cases]
        steps = [self._steps(roots, done, case[1]) for done, case in zip(values, cases)]
        for _ in itertools.zip_longest(*steps):
            pass
        return [[done[root] for root in roots] for done in values]

    def _steps(
        self, roots: Sequence[Scalar], done: dict[Scalar, Scalar], resolve: Resolver | None
    ) -> Iterator[None]:
        for node in walk(roots, stop=done.__contains__):
            if node.op in (SSA, CONSTANT):
                done[node] = node
            elif node not in done:
                operands = [done[operand] for operand in node.operands]
                other = resolve(node, operands) if resolve else None
                if other is None and node.op == "math.exp" and is_absorbed(node, roots):
                    other = self._FUNCTIONS[maths.NORMAL_EXP](*operands)
                other = expansion(self._FUNCTIONS, node, operands) if other is None else other
                if other is None:
                    done[node] = self._build(node, operands)
                    yield
                else:
                    inner: dict[Scalar, Scalar] = {}
                    yield from self._steps([other], inner, None)
                    done[node] = inner[other]

    def now(self, formula: Scalar) -> Scalar:
        return formula if formula.op in (SSA, CONSTANT) else self.evaluate([formula])[0]

    def _build(self, node: Scalar, operands: list[Scalar]) -> Scalar:
        if all(map(is_uniform, operands)):
            values = [self.number(operand) for operand in operands]
            return wrap(build_scalar(node, values, parse_type(held_as(node.dtype))), node.dtype)
        value = build_scalar(
            node, [self.value(operand) for operand in operands], self.type(node.dtype)
        )
        return Scalar(SSA, (), node.dtype, _Register(value, True, self._first_of(node, operands)))

    def _first_of(self, node: Scalar, operands: list[Scalar]) -> Scalar | None:
        if node.op not in ("arith.addi", "arith.subi"):
            return None
        left, right = operands
        if node.op == "arith.addi" and is_uniform(left):
            left, right = right, left
        if (first := first_lane(left)) is None or not is_uniform(right):
            return None
        return first + right if node.op == "arith.addi" else first - right

    def number(self, uniform: Scalar) -> ir.Value:
        uniform = self.now(uniform)
        if uniform.op == SSA:
            return uniform.detail.value
        bits = (
            np.asarray(uniform.detail, BF16.numpy).view(np.int16) if uniform.dtype is BF16 else None
        )
        return scalar_constant(
            uniform.detail if bits is None else int(bits), parse_type(held_as(uniform.dtype))
        )

    def value(self, formula: Scalar) -> ir.Value:
        """Returns a formula's value as a vector, even if every lane is the same."""
        formula = self.now(formula)
        if is_uniform(formula):
            return vector.broadcast(self.type(formula.dtype), self.number(formula))
        return formula.detail.value

    def values(self, formulas: Sequence[Scalar]) -> list[ir.Value]:
        return [self.value(formula) for formula in self.evaluate(formulas)]

    def splat(self, formula: Scalar) -> Scalar:
        return wrap(self.value(formula), formula.dtype)

    def table(self, numbers: Sequence[int], dtype: DType) -> Scalar:
        elements = ir.DenseElementsAttr.get(np.array(numbers, dtype.numpy), type=self.type(dtype))
        return wrap(arith.constant(self.type(dtype), elements), dtype)

    def counting(self, first: Scalar) -> Scalar:
        """Returns `first`, `first + 1`, … across the lanes."""
        value = self.value(self.table(range(self.lanes), first.dtype) + first)
        return Scalar(SSA, (), first.dtype, _Register(value, True, first))

    def mask(self, count: Index) -> Mask:
        """Returns a mask of the first `count` lanes."""
        if isinstance(count, int) and count >= self.lanes:
            return None
        return self.now(
            self.table(range(self.lanes), I32) < integer(minimum(count, self.lanes), I32)
        )

    def tail_mask(self, position: Index, total: Index) -> Mask:
        """Returns the lanes from `position`, a multiple of the width, that lie below `total`."""
        if isinstance(total, int) and total % self.lanes == 0:
            return None
        return self.mask(total - position)

    def is_full(self, mask: Scalar) -> ir.Value:
        if is_uniform(mask := self.now(mask)):
            return self.number(mask)
        return vector.reduction(parse_type("i1"), vector.CombiningKind.AND, self.value(mask))

    def fma(self, left: Scalar, right: Scalar, total: Scalar) -> Scalar:
        if not total.dtype.is_float:
            return total + left * right
        operands = [self.value(operand) for operand in (left, right, total)]
        return wrap(vector.fma(*operands), total.dtype)

    def shuffle(self, left: Scalar, right: Scalar, picks: Sequence[int]) -> Scalar:
        return wrap(vector.shuffle(self.value(left), self.value(right), list(picks)), left.dtype)

    def across(self, kind: str, value: Scalar) -> Scalar:
        """Reduces the lanes to one number."""
        value = self.splat(value)
        for level in reversed(range(int(math.log2(self.lanes)))):
            picks = [lane ^ (1 << level) for lane in range(self.lanes)]
            value = self.now(combine(kind, value, self.shuffle(value, value, picks)))
        return self.first(value)

    def sum_each(self, rows: Sequence[Scalar]) -> Scalar:
        """Takes as many vectors as there are lanes, and returns a vector of their sums."""
        halves = [range(start, 2 * self.lanes, 2) for start in (0, 1)]
        while len(rows) > 1:
            rows = [
                self.now(self.shuffle(*pair, halves[0]) + self.shuffle(*pair, halves[1]))
                for pair in zip(rows[::2], rows[1::2])
            ]
        return rows[0]

    def first(self, value: Scalar) -> Scalar:
        if is_uniform(value := self.now(value)):
            return value
        return wrap(vector.extract(self.value(value), [], [0]), value.dtype)

    def pick(self, sources: Sequence[Scalar], places: Sequence[int]) -> Scalar:
        """Returns a vector of the elements at `places` in the concatenation of `sources`."""
        needed = sorted({place // self.lanes for place in places})
        result = sources[needed[0]]
        held = [place % self.lanes for place in places]
        for source in needed[1:] or needed:
            picks = [
                self.lanes + place % self.lanes if place // self.lanes == source else held[lane]
                for lane, place in enumerate(places)
            ]
            result, held = self.shuffle(result, sources[source], picks), list(range(self.lanes))
        return result

    def transpose(self, rows: Sequence[Scalar]) -> list[Scalar]:
        """Transposes a square block, by log₂(lanes) rounds of interleaving."""
        half, block = self.lanes // 2, list(rows)
        zipped = [
            [start + lane // 2 + lane % 2 * self.lanes for lane in range(self.lanes)]
            for start in (0, half)
        ]
        for _ in range(int(math.log2(self.lanes))):
            block = [
                self.shuffle(block[i], block[i + half], picks)
                for i in range(half)
                for picks in zipped
            ]
        return block


class Scalars(Vectors):
    """Evaluates formulas on single numbers."""

    def __init__(self) -> None:
        super().__init__(1)

    def value(self, formula: Scalar) -> ir.Value:
        return self.number(formula)


def both(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return second if first is None else first
    return first & second


ALWAYS = number(1, BOOL)
