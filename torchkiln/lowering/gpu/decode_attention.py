"""Attention for one query, which is bound by reading the keys and values.

A team of threads takes a key at a time, for all the heads that share it, and keeps a softmax of its
own. Teams and blocks take the keys in turn, so all have work even if a mask hides all but the first
few. A key that is hidden is not loaded.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from torchkiln.analysis.layout import heads_sharing, locate
from torchkiln.analysis.scores import may_hide_keys
from torchkiln.common.dtypes import F32
from torchkiln.common.gpus import WARP
from torchkiln.dialect import Attention
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import ceil_div, largest_divisor, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.key_splits import combined_splits, partial_results
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import Accumulators, dot
from torchkiln.lowering.gpu.operands import below, in_whole_chunks, matrix
from torchkiln.lowering.gpu.rematerialization import rematerialize, repeatable_maps
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.softmax import OnlineSoftmax
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import ThreadVectors, split
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.family import Family, at_least_if_dynamic, estimated
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan

_THREADS = 128
_MOST_SHARERS, _WIDEST_HEAD = 4, 256
_LEAST_KEYS_PER_SPLIT, _MOST_SPLITS = 128, 32
_LEAST_DYNAMIC_KEYS = 1024  # The example may be far smaller than real inputs.


@dataclass(frozen=True)
class DecodeSchedule:
    sharers: int  # Heads that read their common keys and values together.
    splits: int  # Of the keys, among blocks.
    in_flight: int  # Keys that a team loads before it uses the first.
    rematerializes_row: bool


def match(op: Attention, launch: GpuLaunch) -> "DecodeAttention | None":
    is_static = all(x.shape[-1] in range(1, _WIDEST_HEAD + 1) for x in (op.key, op.value))
    is_one = op.query.shape[-2] == 1 and 0 not in op.scores_shape
    return (
        DecodeAttention(op, launch)
        if is_one and is_static and op.query.dtype.widened is F32
        else None
    )


@dataclass
class DecodeAttention(Family[DecodeSchedule]):
    NAME = "decode_attention"

    op: Attention
    launch: GpuLaunch

    def schedules(self) -> Iterator[DecodeSchedule]:
        op, heads = self.op, estimated(product(self.op.type.shape[:-2]))
        sharing = heads_sharing(*(locate(x)[1].grouped([range(x.rank - 2)]) for x in self._cached))
        keys = at_least_if_dynamic(op.key.shape[-2], _LEAST_DYNAMIC_KEYS)
        flags = (True, False) if repeatable_maps(self.launch, op.query) else (False,)
        for sharers in (largest_divisor(sharing, _MOST_SHARERS) or 1, 1):
            wanted = 2 * self.launch.gpu.multiprocessors * sharers // heads
            most = max(min(wanted, keys // _LEAST_KEYS_PER_SPLIT, _MOST_SPLITS), 1)
            for rest in itertools.product((most, 1, ceil_div(most, 2)), (2, 4), flags):
                yield DecodeSchedule(sharers, *rest)

    @functools.cached_property
    def _lanes(self) -> int:
        return self.launch.lanes_for([self.op.key.dtype])

    @functools.cached_property
    def _cached(self) -> list[Tensor]:
        return [in_whole_chunks(x, self._lanes) for x in (self.op.key, self.op.value)]

    def emit(self, schedule: DecodeSchedule) -> Plan:
        op, launch, rank, splits = self.op, self.launch, self.op.type.rank, schedule.splits
        launch.threads, groups = _THREADS, [range(rank - 2), [rank - 2], [rank - 1]]
        if schedule.rematerializes_row:
            rematerialize(launch, op.query)
        query, *cached = (launch.input(x).grouped(groups) for x in (op.query, *self._cached))
        scores = Formulas(launch, [op.scores], op.scores_shape)
        scores.groups = groups
        if splits == 1:
            sink, statistics = Sink.of(op, launch, groups, [1]), list[Operand]()
        else:
            sink, statistics = partial_results(op, launch, groups, splits)

        def body(kernel: Kernel) -> None:
            block = _DecodeBlock(op, schedule, kernel, self._lanes, launch.gpu.subgroup)
            block.store(block.attend(query, cached, scores), sink, statistics)

        flops = 2 * product(op.scores_shape) * (op.query.shape[-1] + op.value.shape[-1])
        grid = [product(op.type.shape[:-2]) // schedule.sharers, splits]
        whole = Plan("decode_attention", launch, grid, body, flops)
        return whole if splits == 1 else replace(whole, finish=lambda x: combined_splits(op, *x))


@dataclass
class _DecodeBlock:
    """The softmax's rows are heads. Its columns are features, from the thread's first."""

    op: Attention
    schedule: DecodeSchedule
    kernel: Kernel
    lanes: int
    subgroup: int

    def __post_init__(self) -> None:
        self.widths = [cast(int, x.shape[-1]) for x in (self.op.key, self.op.value)]
        size = min(1 << (ceil_div(max(self.widths), self.lanes) - 1).bit_length(), WARP)
        self.team = Team(size, 1, _THREADS, self.subgroup)
        self.feature = self.team.member(thread_number()) * self.lanes
        self.first_head, self.heads = (
            self.kernel.place[0] * self.schedule.sharers,
            range(self.schedule.sharers),
        )
        self.scalars = cast(ThreadVectors, self.kernel.vectors)

    def _own_features(self, width: int) -> list[int]:
        starts = range(0, width, self.team.size * self.lanes)
        return [start + lane for start in starts for lane in range(self.lanes)]

    def _query(self, query: Operand, head: int) -> list[Scalar]:
        width, found = self.widths[0], []
        for at in (self.feature + x for x in self._own_features(width)):
            value = self.kernel[query].element([self.first_head + head, 0, minimum(at, width - 1)])
            found.append(select(below(at, width), value.to(F32), 0))
        return self.scalars.evaluate(found)

    def _row(self, operand: Operand, width: int, key: Index, is_needed: Scalar) -> list[Scalar]:
        """Loads this thread's features of a key or a value, or zeros."""
        source = matrix(self.kernel[operand], self.first_head, key + 1, width)
        chunks = (
            source.row(key)(self.feature + x) for x in self._own_features(width)[:: self.lanes]
        )
        vectors = (source.fetch(chunk.only_if(is_needed), self.lanes) for chunk in chunks)
        wide = self.scalars.with_lanes(self.lanes)
        return [x for vector in vectors for x in split(wide.converted(vector, F32), self.lanes)]

    def attend(
        self, query: Operand, cached: Sequence[Operand], formulas: Formulas
    ) -> OnlineSoftmax[Accumulators]:
        op, kernel, team, count = self.op, self.kernel, self.team, self.schedule.in_flight
        end = kernel.size(op.key.shape[-2])
        end = minimum(end, 1) if op.causal else end
        queries = [self._query(query, head) for head in self.heads]
        places = itertools.product(self.heads, self._own_features(self.widths[1]))
        zeros = Accumulators(dict.fromkeys(places, number(0, F32)), self.scalars)
        start = OnlineSoftmax.start(
            zeros, lambda _, x: list(x), lambda x: self.scalars.now(x.apply("exp"))
        )

        def score(head: int, key: Index, total: Scalar) -> Scalar:
            at = [self.first_head + head, 0, minimum(key, end - 1)]
            (value,) = formulas.evaluate(kernel, [op.scores], at, None, accs=[total])
            return select(below(key, end), value, -math.inf)

        def is_needed(key: Index) -> Scalar:
            if not may_hide_keys(op.scores):
                return below(key, end)
            shown = (score(x, key, number(0, F32)).compare("ne", -math.inf) for x in self.heads)
            return self.scalars.now(functools.reduce(Scalar.__or__, shown))

        def turn(first: Index, carried: list[Scalar]) -> list[Scalar]:
            keys = [first + i * team.count + team.number(thread_number()) for i in range(count)]
            needed = [is_needed(key) for key in keys]
            rows, values = (
                [self._row(*x, *key) for key in zip(keys, needed)] for x in zip(cached, self.widths)
            )
            pairs = list(itertools.product(self.heads, range(count)))
            own = self.scalars.evaluate(
                [dot(queries[head], rows[i], number(0, F32)) for head, i in pairs]
            )
            totals = team.combined(kernel, thread_number(), "sum", own)
            scores = Accumulators(dict(zip(pairs, totals)), self.scalars)
            softmax, weights = start.holding(carried).advanced(
                scores.mapped(lambda head, i, x: score(head, keys[i], x))
            )
            by_feature = dict(zip(zeros.own_columns, zip(*values)))
            outputs = softmax.outputs.mapped(
                lambda head, at, x: dot(
                    [weights.at[head, i] for i in range(count)], by_feature[at], x
                )
            )
            return replace(softmax, outputs=outputs).values

        each = count * team.count
        turns = kernel.place[1] * each, end, self.schedule.splits * each
        return start.holding(fold(self.scalars, turns, start.values, turn))

    def store(
        self, softmax: OnlineSoftmax[Accumulators], sink: Sink, statistics: Sequence[Operand]
    ) -> None:
        """Joins the teams' softmaxes, and stores the result."""
        kernel, thread, features = self.kernel, thread_number(), softmax.outputs.own_columns
        across = partial(
            Team(self.team.count, self.team.size, _THREADS, self.subgroup).combined, kernel, thread
        )
        for head, peak in zip(self.heads, across("max", list(softmax.peaks.values()))):
            fade = softmax.exp(softmax.peaks[head] - peak)
            own = [softmax.sums[head], *(softmax.outputs.at[head, x] for x in features)]
            total, *sums = across("sum", self.scalars.evaluate([x * fade for x in own]))
            # The peak weighs 1, so only a row with nothing to attend to sums to less.
            scale = 1 / (total if self.op.nan_if_hidden and not statistics else total.max(1))
            for _ in if_below(thread, self.team.size):
                for further, value in zip(
                    features, self.scalars.evaluate([x * scale for x in sums])
                ):
                    for _ in if_below(at := self.feature + further, self.widths[1]):
                        sink.store(kernel, [self.first_head + head, 0, at], [value])
            for operand, value in zip(statistics, (peak, total)):
                for _ in if_below(thread, 1):
                    kernel[operand].store([self.first_head + head, kernel.place[1], 0], value)
