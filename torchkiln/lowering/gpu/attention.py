"""Attention in one kernel, on any GPU. A block takes some queries through the keys.

At each step two panels serve two products in turn: queries by keys, then weights by values.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Attention
from torchkiln.dialect.scalar import Scalar, select
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product, round_up
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import Accumulators
from torchkiln.lowering.gpu.operands import TileRows, below, in_whole_chunks, matrix
from torchkiln.lowering.gpu.simt import ACROSS, DOWN, RegisterBlocks, SharedPanel
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.softmax import OnlineSoftmax
from torchkiln.lowering.gpu.threads import barrier, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, join
from torchkiln.lowering.kernels.control import fold
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan

_LANES = 4  # Of a chunk. In each of its rows, a thread has the scores of whole chunks of keys.
_KEYS = ACROSS * _LANES  # In a step.
_WIDEST_HEAD = 128
_MOST_OUTPUTS = 64 * 64  # In a block.


@dataclass(frozen=True)
class QuerySchedule:
    queries: int  # In a block.


class SimtAttention(Family[QuerySchedule]):
    NAME = "attention"

    def __init__(self, op: Attention, launch: GpuLaunch) -> None:
        width = op.type.shape[-1]
        if op.query.dtype.widened is not F32 or 0 in op.scores_shape:
            raise NoMatch("it is empty or in f64")
        if not isinstance(width, int) or not 0 < width <= _WIDEST_HEAD:
            raise NoMatch(f"its heads are not of a static size up to {_WIDEST_HEAD}")
        self.op, self.launch, self.width, self.columns = op, launch, width, round_up(width, DOWN)

    def schedules(self) -> Iterable[QuerySchedule]:
        if 64 * self.columns > _MOST_OUTPUTS:
            return [QuerySchedule(32)]
        return map(QuerySchedule, (32, 64) if self.op.type.shape[-2] in range(33) else (64, 32))

    def emit(self, schedule: QuerySchedule) -> Plan:
        op, launch, queries = self.op, self.launch, schedule.queries
        (*batch, rows, _), width, columns = op.type.shape, self.width, self.columns
        groups = [range(len(batch)), [len(batch)], [len(batch) + 1]]
        padded = [in_whole_chunks(x, _LANES) for x in (op.query, op.key)]
        query, key, value = (launch.input(x).grouped(groups) for x in (*padded, op.value))
        scores, sink = (
            Formulas(launch, [op.scores], op.scores_shape),
            Sink.of(op, launch, groups, [1]),
        )
        scores.groups, launch.threads = groups, DOWN * ACROSS
        mma = cast(RegisterBlocks, launch.mma_for(op.query, op.key)).with_whole_rows()

        def body(kernel: Kernel) -> None:
            block = _SimtBlock(op, mma, kernel, queries, query, key, value, scores)
            panels = [SharedPanel(kernel, F32, count) for count in (queries, max(columns, _KEYS))]
            start = OnlineSoftmax.start(
                mma.zeros(queries, columns),
                mma.over_rows(kernel, launch.gpu.subgroup),
                lambda x: SCALARS.now(x.apply("exp")),
            )

            def turn(first_key: Index, carried: list[Scalar]) -> list[Scalar]:
                softmax, weights = start.holding(carried).advanced(block.scores(panels, first_key))
                weighed = block.weighed(softmax.outputs, weights, panels, first_key)
                return replace(softmax, outputs=weighed).values

            def store(row: Index, column: Index, accs: Sequence[Scalar]) -> None:
                sink.store(kernel, [block.batch, block.first_row + row, column], accs)

            done = start.holding(fold(SCALARS, (0, block.end, _KEYS), start.values, turn)).finished(
                nan_if_hidden=op.nan_if_hidden
            )
            mma.store_each(done.outputs, (block.rows - block.first_row, width), store)

        flops = 2 * product(op.scores_shape) * (op.query.shape[-1] + width)
        return Plan("attention", launch, [product(batch), ceil_div(rows, queries)], body, flops)


@dataclass
class _SimtBlock:
    op: Attention
    mma: RegisterBlocks
    kernel: Kernel
    queries: int
    query: Operand
    key: Operand
    value: Operand
    formulas: Formulas

    def __post_init__(self) -> None:
        self.batch, self.first_row = self.kernel.place[0], self.kernel.place[1] * self.queries
        self.rows, keys = map(self.kernel.size, self.op.scores_shape[-2:])
        self.end = minimum(keys, self.first_row + self.queries) if self.op.causal else keys

    def scores(self, panels: list[SharedPanel], first_key: Index) -> Accumulators:
        """Computes one step's scores. Past an edge, a mask is read at that edge."""
        kernel, features = self.kernel, self.op.query.shape[-1]
        first_row, first_column = self.mma.corner()

        def key_of(row: Index) -> Index:
            return first_key + row % ACROSS * _LANES + row // ACROSS

        def score(row: int, column: int, total: Scalar) -> Scalar:
            query, key = self.first_row + first_row + row, key_of(first_column + column)
            at = [self.batch, minimum(query, self.rows - 1), minimum(key, self.end - 1)]
            (value,) = self.formulas.evaluate(kernel, [self.op.scores], at, None, accs=[total])
            stop = minimum(self.end, query + 1) if self.op.causal else self.end
            return select(below(key, stop), value, -math.inf)

        queries = matrix(kernel[self.query], self.batch, self.rows, features)
        keys = matrix(kernel[self.key], self.batch, self.end, features)
        operands = TileRows(queries, lambda row: self.first_row + row), TileRows(keys, key_of)
        steps = 0, kernel.size(ceil_div(features, panels[0].k_size))
        return self.mma.over_k((self.queries, _KEYS), panels, operands, steps).mapped(score)

    def weighed(
        self,
        outputs: Accumulators,
        weights: Accumulators,
        panels: list[SharedPanel],
        first_key: Index,
    ) -> Accumulators:
        (left, right), (first_row, first_column) = panels, self.mma.corner()
        for row, column in (place for place in weights.at if place[1] < ACROSS):
            own = join([weights.at[row, column + i * ACROSS] for i in range(_LANES)])
            left.put(first_row + row, first_column + column, own)
        # Values lie the other way, so neighbouring threads load neighbouring features.
        first_feature, chunk = thread_number() % DOWN, thread_number() // DOWN
        keys = [first_key + chunk * _LANES + i for i in range(_LANES)]
        for further in range(0, outputs.own_columns[-1] + 1, DOWN):
            feature = first_feature + further
            right.put(feature, chunk, join([self._value(key, feature) for key in keys]))
        barrier()
        outputs = self.mma.multiplied(outputs, left, right)
        barrier()
        return outputs

    def _value(self, key: Index, feature: Index) -> Scalar:
        last_feature = self.kernel.size(self.op.type.shape[-1]) - 1
        at = [self.batch, minimum(key, self.end - 1), minimum(feature, last_feature)]
        return select(below(key, self.end), self.kernel[self.value].element(at).widened(), 0)
