"""Attention for a single query, as in decoding, where fetching keys and values takes the time.

Heads that share keys and values read them together. The keys are cut into spans, so that a few
heads can keep many cores busy. The kernel leaves each span's sums, and a map joins them.
"""

import math
from collections.abc import Sequence

from torchkiln.analysis.layout import Layout
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Attention, build
from torchkiln.dialect.scalar import Scalar, number, read, select
from torchkiln.ir.index import Index, maximum, minimum
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import largest_divisor, product
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cpu.attention.flash import FLOOR, head_sizes, is_rows, unwidened
from torchkiln.lowering.cpu.elementwise.rematerialization import recompute
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.passes.legalize.expand import finished

_BLOCK_KEYS = 32
_MOST_SHARERS = 8
_ENOUGH_PLACES = 12
_LEAST_SPAN = 32


def plan(op: Attention, launch: CpuLaunch) -> Plan | None:
    if op.query.shape[-2] != 1 or 0 in (*op.key.shape, *op.type.shape):
        return None
    if op.query.dtype.widened is not F32:
        raise NoMatch(f"there is no kernel for {op.query.dtype}")
    schedule = _Schedule(op, launch)
    return Plan(
        "attention for one query",
        launch,
        [schedule.heads // schedule.sharers, schedule.spans],
        lambda kernel: _Worker(schedule, kernel).run(),
        2 * product(op.scores_shape) * (schedule.features + schedule.outputs),
        finish=lambda results: _joined(op, *results),
    )


def _joined(op: Attention, sums: Tensor, peaks: Tensor, totals: Tensor) -> Tensor:
    fade = (read(peaks) - read(peaks).reduce("max")).apply("exp")
    total = (read(totals) * fade).reduce("sum")
    total = total if op.nan_if_hidden else total.max(math.ulp(1))  # Only a hidden row is below 1.
    mean = (read(sums) * fade).reduce("sum") * (1 / total)
    return finished(op, *build.compute_all(sums.shape, [], [mean], [1], "join spans"))


def _sharers(*layouts: Layout) -> int:
    """How many heads in a row have the same keys and values."""
    lasts = [x.axes[0][-1] for x in layouts if x.axes[0]]
    repeats = [x.size if x.stride == 0 and isinstance(x.size, int) else 1 for x in lasts]
    return largest_divisor(math.gcd(*repeats), _MOST_SHARERS) or 1


class _Schedule:
    def __init__(self, op: Attention, launch: CpuLaunch) -> None:
        self.op, self.registers = op, launch.machine.registers
        self.features, self.outputs = head_sizes(op)
        batch, rank = op.type.shape[:-2], op.type.rank
        groups = [range(rank - 2), [rank - 2], [rank - 1]]
        self.heads, self.keys = product(batch), op.key.shape[-2]
        query, key, value = (
            build.broadcast(x, (*batch, *x.shape[-2:]))
            for x in (op.query, unwidened(op.key), unwidened(op.value))
        )
        recompute(launch, query)
        self.query = launch.input(query, is_rows).grouped(groups)
        self.key, self.value = (launch.input(x, is_rows).grouped(groups) for x in (key, value))
        self.sharers = _sharers(self.key.layout, self.value.layout)
        self.formulas = Formulas(launch, [op.masked_scores], op.scores_shape)
        self.formulas.groups = groups
        self.spans = -(-_ENOUGH_PLACES * self.sharers // launch.estimate(self.heads))
        if isinstance(self.keys, int):
            self.spans = min(self.spans, -(-self.keys // _LEAST_SPAN))
        self.sums, self.peaks, self.totals = (
            launch.temporary(TensorType((self.heads, self.spans, width), F32))
            for width in (self.outputs, 1, 1)
        )


class _Worker:
    def __init__(self, schedule: _Schedule, kernel: Kernel) -> None:
        self.schedule, self.kernel, self.vectors = schedule, kernel, kernel.vectors
        self.lanes, sharers = kernel.vectors.lanes, schedule.sharers
        self.head, self.span = kernel.place[0] * sharers, kernel.place[1]
        self.pitch = self.lanes * -(-max(schedule.features, schedule.outputs) // self.lanes)
        self.queries, self.sums = (kernel.scratch(F32, sharers * self.pitch) for _ in range(2))
        # A head's peak and its totals, a vector each.
        self.peaks, self.totals = (kernel.scratch(F32, sharers * self.lanes) for _ in range(2))
        self.products = kernel.scratch(F32, sharers * _BLOCK_KEYS * self.lanes)
        self.weights = kernel.scratch(F32, sharers * _BLOCK_KEYS)

    def run(self) -> None:
        schedule, lanes = self.schedule, self.lanes
        keys, unit = self.kernel.size(schedule.keys), schedule.spans * lanes
        length = maximum((keys + (unit - 1)) // unit * lanes, _LEAST_SPAN)
        end = minimum((self.span + 1) * length, keys)
        for own in loop(0, schedule.sharers):
            self._start(own)
        for first in loop(self.span * length, end, _BLOCK_KEYS):
            count = minimum(end - first, _BLOCK_KEYS)
            self._multiply(first, count)
            for own in loop(0, schedule.sharers):
                self._soften(own, first, count)
            self._add_values(first, count)
        for own in loop(0, schedule.sharers):
            self._finish(own)

    def _load(self, operand: Operand, position: Sequence[Index], length: int) -> Scalar:
        buffer, mask = self.kernel[operand], self.vectors.tail_mask(position[-1], length)
        return self.vectors.now(buffer.memory.load(buffer.at.offset(position), mask).to(F32))

    def _prefetch(self, operand: Operand, key: Index, length: int) -> None:
        for at in range(0, length, CACHE_LINE // operand.dtype.bytes):
            self.kernel[operand].prefetch([self.head, key, at])

    def _start(self, own: Index) -> None:
        schedule = self.schedule
        for at in loop(0, schedule.features, self.lanes):
            query = self._load(schedule.query, [self.head + own, 0, at], schedule.features)
            self.queries.store(own * self.pitch + at, query)
        for at in loop(0, schedule.outputs, self.lanes):
            self.sums.store(own * self.pitch + at, number(0, F32))
        self.peaks.store(own * self.lanes, number(FLOOR, F32))
        self.totals.store(own * self.lanes, number(0, F32))

    def _multiply(self, first: Index, count: Index) -> None:
        """Each product is left as a vector of partial sums."""
        schedule = self.schedule
        for k in loop(0, count):
            self._prefetch(schedule.value, first + k, schedule.outputs)
            products = [number(0, F32)] * schedule.sharers
            for at in range(0, schedule.features, self.lanes):
                key = self._load(schedule.key, [self.head, first + k, at], schedule.features)
                products = [
                    self.vectors.fma(self.queries.load(own * self.pitch + at), key, total)
                    for own, total in enumerate(products)
                ]
            for own, total in enumerate(products):
                self.products.store((own * _BLOCK_KEYS + k) * self.lanes, total)

    def _soften(self, own: Index, first: Index, count: Index) -> None:
        """From products to weights. What the earlier blocks left fades if the peak rises."""
        schedule, vectors, lanes = self.schedule, self.vectors, self.lanes

        def score(k: Index, carried: list[Scalar]) -> list[Scalar]:
            start, mask = own * _BLOCK_KEYS + k, vectors.mask(count - k)
            parts = [self.products.load((start + i) * lanes) for i in range(lanes)]
            (scores,) = schedule.formulas.evaluate(
                self.kernel,
                [schedule.op.masked_scores],
                [self.head + own, 0, first + k],
                mask,
                totals=[vectors.sum_each(parts)],
            )
            scores = vectors.now(scores if mask is None else select(mask, scores, -math.inf))
            self.weights.store(start, scores)
            # A NaN is left out of the maximum, and still spoils the total.
            return [select(scores > carried[0], scores, carried[0])]

        def weigh(k: Index, carried: list[Scalar]) -> list[Scalar]:
            weights = vectors.now((self.weights.load(own * _BLOCK_KEYS + k) - peak).apply("decay"))
            self.weights.store(own * _BLOCK_KEYS + k, weights)
            return [carried[0] + weights]

        old = self.peaks.load(own * lanes)
        peak = vectors.across("max", *fold(vectors, (0, count, lanes), [old], score))
        fade = vectors.now((old - peak).apply("decay"))
        faded = self.totals.load(own * lanes) * fade
        self.totals.store(own * lanes, *fold(vectors, (0, count, lanes), [faded], weigh))
        self.peaks.store(own * lanes, peak)
        for at in loop(0, schedule.outputs, lanes):
            self.sums.store(own * self.pitch + at, self.sums.load(own * self.pitch + at) * fade)

    def _add_values(self, first: Index, count: Index) -> None:
        schedule = self.schedule
        columns = range(0, schedule.outputs, self.lanes)
        width = max((schedule.registers - 2) // (schedule.sharers + 1), 1)
        for start in range(0, len(columns), width):
            self._add_strip(columns[start : start + width], first, count)

    def _add_strip(self, columns: range, first: Index, count: Index) -> None:
        schedule, sharers = self.schedule, range(self.schedule.sharers)

        def add(k: Index, sums: list[Scalar]) -> list[Scalar]:
            if columns[0] == 0:
                self._prefetch(schedule.key, first + k + _BLOCK_KEYS, schedule.features)
            at = [self.head, first + k]
            values = [self._load(schedule.value, [*at, x], schedule.outputs) for x in columns]
            weights = [self.weights.element(own * _BLOCK_KEYS + k) for own in sharers]
            terms = [(weight, value) for weight in weights for value in values]
            return [self.vectors.fma(*term, total) for term, total in zip(terms, sums)]

        places = [own * self.pitch + at for own in sharers for at in columns]
        sums = fold(self.vectors, (0, count, 1), [self.sums.load(x) for x in places], add)
        for place, total in zip(places, sums):
            self.sums.store(place, total)

    def _finish(self, own: Index) -> None:
        schedule, kernel, row = self.schedule, self.kernel, [self.head + own, self.span]
        sums, peaks, totals = (kernel[x] for x in (schedule.sums, schedule.peaks, schedule.totals))
        for at in loop(0, schedule.outputs, self.lanes):
            mask = self.vectors.tail_mask(at, schedule.outputs)
            sums.store([*row, at], self.sums.load(own * self.pitch + at), mask)
        peaks.store([*row, 0], self.peaks.element(own * self.lanes))
        totals.store([*row, 0], self.vectors.across("sum", self.totals.load(own * self.lanes)))
