"""Decode attention: a single query, where fetching the keys and values takes the time.

Heads that share keys and values read them together. The keys are split among workgroups, so that a
few heads can keep many cores busy. The kernel writes each split's partial sums, and a `kiln.map`
combines them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchkiln.analysis.layout import heads_sharing
from torchkiln.analysis.scores import may_hide_keys
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32, I32
from torchkiln.dialect import Attention, build
from torchkiln.dialect.scalar import Scalar, number, read, select
from torchkiln.ir.index import Index, maximum, minimum, to_index
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cpu.attention.flash import head_sizes, is_rows, unwidened
from torchkiln.lowering.cpu.attention.gathered import Rows, rows_of
from torchkiln.lowering.cpu.elementwise.rematerialization import rematerialize
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.softmax import LOWEST_PEAK, raised_peak, weight_under
from torchkiln.lowering.kernels.vectors import integer
from torchkiln.passes.legalize.expand import finished

_BLOCK_KEYS = 32
_MOST_SHARERS = 8
_ENOUGH_PLACES = 12
_LEAST_SPAN = 32


@dataclass(frozen=True)
class DecodeSchedule:
    sharers: int  # Heads that read their common keys and values together.
    splits: int  # Of the keys, among workgroups.


def match(op: Attention, launch: CpuLaunch) -> "DecodeAttention | None":
    if op.query.shape[-2] != 1 or 0 in (*op.key.shape, *op.type.shape):
        return None
    if op.query.dtype.widened is not F32:
        raise NoMatch(f"there is no kernel for {op.query.dtype}")
    return DecodeAttention(op, launch)


def _joined(op: Attention, sums: Tensor, peaks: Tensor, denominators: Tensor) -> Tensor:
    fade = (read(peaks) - read(peaks).reduce("max")).apply("exp")
    total = (read(denominators) * fade).reduce("sum")
    total = total if op.nan_if_hidden else total.max(math.ulp(1))  # Only a hidden row is below 1.
    mean = (read(sums) * fade).reduce("sum") * (1 / total)
    return finished(op, *build.compute_all(sums.shape, [], [mean], [1], "join spans"))


class DecodeAttention(Family[DecodeSchedule]):
    NAME = "decode_attention"

    def __init__(self, op: Attention, launch: CpuLaunch) -> None:
        self.op, self.launch, self.registers = op, launch, launch.machine.registers
        self.features, self.outputs = head_sizes(op)
        batch, rank = op.type.shape[:-2], op.type.rank
        groups = [range(rank - 2), [rank - 2], [rank - 1]]
        self.heads, self.keys = product(batch), op.key.shape[-2]
        query, key, value = (
            build.broadcast(x, (*batch, *x.shape[-2:]))
            for x in (op.query, unwidened(op.key), unwidened(op.value))
        )
        rematerialize(launch, query)
        self.query = launch.input(query, is_rows).grouped(groups)
        self.key, self.value = (rows_of(launch, x, groups) for x in (key, value))
        # Texts that share a step are padded to one length.
        self.skips_padding = bool(self.key.table) and may_hide_keys(op.masked_scores)
        self.formulas = Formulas(launch, [op.masked_scores], op.scores_shape)
        self.formulas.groups = groups

    def schedules(self) -> Iterator[DecodeSchedule]:
        common = heads_sharing(self.key.operand.layout, self.value.operand.layout)
        for sharers in (x for x in range(_MOST_SHARERS, 0, -1) if common % x == 0):
            splits = ceil_div(_ENOUGH_PLACES * sharers, estimated(self.heads))
            if isinstance(self.keys, int):
                splits = min(splits, ceil_div(self.keys, _LEAST_SPAN))
            yield from (DecodeSchedule(sharers, x) for x in (splits, 2 * splits, 1))

    def emit(self, schedule: DecodeSchedule) -> Plan:
        self.sums, self.peaks, self.denominators = (
            self.launch.temporary(TensorType((self.heads, schedule.splits, width), F32))
            for width in (self.outputs, 1, 1)
        )
        return Plan(
            "attention for one query",
            self.launch,
            [self.heads // schedule.sharers, schedule.splits],
            lambda kernel: _DecodeEmitter(self, schedule, kernel).run(),
            2 * product(self.op.scores_shape) * (self.features + self.outputs),
            finish=lambda results: _joined(self.op, *results),
        )


class _DecodeEmitter:
    def __init__(self, family: DecodeAttention, schedule: DecodeSchedule, kernel: Kernel) -> None:
        self.schedule = schedule
        self.family, self.kernel, self.vectors = family, kernel, kernel.vectors
        self.lanes, sharers = kernel.vectors.lanes, self.schedule.sharers
        self.head, self.span = kernel.place[0] * sharers, kernel.place[1]
        self.pitch = self.lanes * ceil_div(max(family.features, family.outputs), self.lanes)
        self.queries, self.sums = (kernel.scratch(F32, sharers * self.pitch) for _ in range(2))
        # A head's peak and its totals, a vector each.
        self.peaks, self.denominators = (
            kernel.scratch(F32, sharers * self.lanes) for _ in range(2)
        )
        self.products = kernel.scratch(F32, sharers * _BLOCK_KEYS * self.lanes)
        self.weights = kernel.scratch(F32, sharers * _BLOCK_KEYS)

    def run(self) -> None:
        family, lanes = self.family, self.lanes
        keys, unit = self.kernel.size(family.keys), self.schedule.splits * lanes
        start = self._first_shown(keys) if family.skips_padding else 0
        length = maximum((keys - start + (unit - 1)) // unit * lanes, _LEAST_SPAN)
        end = minimum(start + (self.span + 1) * length, keys)
        for own in loop(0, self.schedule.sharers):
            self._start(own)
        for first in loop(start + self.span * length, end, _BLOCK_KEYS):
            count = minimum(end - first, _BLOCK_KEYS)
            self._multiply(first, count)
            for own in loop(0, self.schedule.sharers):
                self._soften(own, first, count)
            self._add_values(first, count)
        for own in loop(0, self.schedule.sharers):
            self._finish(own)

    def _first_shown(self, keys: Index) -> Index:
        """Returns the first key that a mask does not hide.

        Sums that start there have the same bits however much padding lies before.
        """
        family, vectors = self.family, self.vectors

        def scan(k: Index, carried: list[Scalar]) -> list[Scalar]:
            (least,), mask = carried, vectors.mask(keys - k)
            for own in range(self.schedule.sharers):
                at, zero = [self.head + own, 0, k], [number(0, F32)]
                (scores,) = family.formulas.evaluate(
                    self.kernel, [family.op.masked_scores], at, mask, accs=zero
                )
                is_shown = scores.compare("ne", -math.inf)
                is_shown = is_shown if mask is None else is_shown & mask
                least = select(is_shown, least.min(vectors.counting(integer(k, I32))), least)
            return [least]

        (least,) = fold(vectors, (0, keys, self.lanes), [integer(keys, I32)], scan)
        return to_index(vectors.number(vectors.across("min", least)))

    def _load(self, operand: Operand, start: Index, at: Index, length: int) -> Scalar:
        loaded = self.kernel[operand].memory.load(start + at, self.vectors.tail_mask(at, length))
        return self.vectors.now(loaded.to(F32))

    def _prefetch(self, rows: Rows, key: Index, length: int) -> None:
        key = minimum(key, self.kernel.size(self.family.keys) - 1) if rows.table else key
        start = rows.start(self.kernel, self.head, key)
        for at in range(0, length, CACHE_LINE // rows.operand.dtype.bytes):
            self.kernel[rows.operand].memory.prefetch(start + at)

    def _start(self, own: Index) -> None:
        family = self.family
        start = self.kernel[family.query].at.offset([self.head + own, 0, 0])
        for at in loop(0, family.features, self.lanes):
            query = self._load(family.query, start, at, family.features)
            self.queries.store(own * self.pitch + at, query)
        for at in loop(0, family.outputs, self.lanes):
            self.sums.store(own * self.pitch + at, number(0, F32))
        self.peaks.store(own * self.lanes, number(LOWEST_PEAK, F32))
        self.denominators.store(own * self.lanes, number(0, F32))

    def _multiply(self, first: Index, count: Index) -> None:
        """Multiplies the queries by a block of keys.

        Each product is left as a vector of partial sums.
        """
        family = self.family
        for k in loop(0, count):
            self._prefetch(family.value, first + k, family.outputs)
            products = [number(0, F32)] * self.schedule.sharers
            start = family.key.start(self.kernel, self.head, first + k)
            for at in range(0, family.features, self.lanes):
                key = self._load(family.key.operand, start, at, family.features)
                products = [
                    self.vectors.fma(self.queries.load(own * self.pitch + at), key, total)
                    for own, total in enumerate(products)
                ]
            for own, total in enumerate(products):
                self.products.store((own * _BLOCK_KEYS + k) * self.lanes, total)

    def _soften(self, own: Index, first: Index, count: Index) -> None:
        """Turns a block's products into weights and rescales the earlier sums if the peak rises."""
        family, vectors, lanes = self.family, self.vectors, self.lanes

        def score(k: Index, carried: list[Scalar]) -> list[Scalar]:
            start, mask = own * _BLOCK_KEYS + k, vectors.mask(count - k)
            parts = [self.products.load((start + i) * lanes) for i in range(lanes)]
            (scores,) = family.formulas.evaluate(
                self.kernel,
                [family.op.masked_scores],
                [self.head + own, 0, first + k],
                mask,
                accs=[vectors.sum_each(parts)],
            )
            scores = vectors.now(scores if mask is None else select(mask, scores, -math.inf))
            self.weights.store(start, scores)
            return [raised_peak(carried[0], scores)]

        def weigh(k: Index, carried: list[Scalar]) -> list[Scalar]:
            weights = vectors.now(weight_under(peak, self.weights.load(own * _BLOCK_KEYS + k)))
            self.weights.store(own * _BLOCK_KEYS + k, weights)
            return [carried[0] + weights]

        old = self.peaks.load(own * lanes)
        peak = vectors.across("max", *fold(vectors, (0, count, lanes), [old], score))
        fade = vectors.now(weight_under(peak, old))
        faded = self.denominators.load(own * lanes) * fade
        self.denominators.store(own * lanes, *fold(vectors, (0, count, lanes), [faded], weigh))
        self.peaks.store(own * lanes, peak)
        for at in loop(0, family.outputs, lanes):
            self.sums.store(own * self.pitch + at, self.sums.load(own * self.pitch + at) * fade)

    def _add_values(self, first: Index, count: Index) -> None:
        family = self.family
        columns = range(0, family.outputs, self.lanes)
        width = max((family.registers - 2) // (self.schedule.sharers + 1), 1)
        for start in range(0, len(columns), width):
            self._add_strip(columns[start : start + width], first, count)

    def _add_strip(self, columns: range, first: Index, count: Index) -> None:
        family, sharers = self.family, range(self.schedule.sharers)

        def add(k: Index, sums: list[Scalar]) -> list[Scalar]:
            if columns[0] == 0:
                self._prefetch(family.key, first + k + _BLOCK_KEYS, family.features)
            start = family.value.start(self.kernel, self.head, first + k)
            values = [self._load(family.value.operand, start, x, family.outputs) for x in columns]
            weights = [self.weights.element(own * _BLOCK_KEYS + k) for own in sharers]
            terms = [(weight, value) for weight in weights for value in values]
            return [self.vectors.fma(*term, total) for term, total in zip(terms, sums)]

        places = [own * self.pitch + at for own in sharers for at in columns]
        sums = fold(self.vectors, (0, count, 1), [self.sums.load(x) for x in places], add)
        for place, total in zip(places, sums):
            self.sums.store(place, total)

    def _finish(self, own: Index) -> None:
        family, kernel, row = self.family, self.kernel, [self.head + own, self.span]
        sums, peaks, denominators = (
            kernel[x] for x in (family.sums, family.peaks, family.denominators)
        )
        for at in loop(0, family.outputs, self.lanes):
            mask = self.vectors.tail_mask(at, family.outputs)
            sums.store([*row, at], self.sums.load(own * self.pitch + at), mask)
        peaks.store([*row, 0], self.peaks.element(own * self.lanes))
        denominators.store(
            [*row, 0], self.vectors.across("sum", self.denominators.load(own * self.lanes))
        )
