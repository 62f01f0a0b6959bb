"""Attention in one kernel. A block takes some queries through the keys, with an online softmax."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torchkiln.analysis.layout import Groups
from torchkiln.analysis.scores import without_scale
from torchkiln.common.dtypes import F32, I32
from torchkiln.common.gpus import WARP, AttentionTiling
from torchkiln.dialect import Attention
from torchkiln.dialect.scalar import ACCUMULATOR, Scalar, select
from torchkiln.ir.index import Index, maximum, minimum
from torchkiln.ir.sizes import Size, ceil_div, product
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.cuda.attention_schedule import BUFFERS, AttentionProblem, AttentionSchedule
from torchkiln.lowering.cuda.epilogue import SharedAccumulators
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.cuda.loader import Loader
from torchkiln.lowering.cuda.main_loop import WarpMma
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.cuda.vectors import CUDA_SCALARS
from torchkiln.lowering.cuda.wgmma import WarpGroups
from torchkiln.lowering.gpu.key_splits import combined_splits, partial_results
from torchkiln.lowering.gpu.operands import CHUNKS, GlobalMatrix, below, in_whole_chunks, matrix
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.softmax import OnlineSoftmax, larger
from torchkiln.lowering.gpu.team import shuffled
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST
from torchkiln.lowering.gpu.widths import at_width
from torchkiln.lowering.kernels.control import changed_if, fold, if_below
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import integer
from torchkiln.lowering.maths import NORMAL_EXP2


class TensorCoreAttention(Family[AttentionSchedule]):
    NAME = "attention"

    def __init__(self, op: Attention, launch: CudaLaunch) -> None:
        self.op, self.launch, self.mma = op, launch, launch.mma_for(op.query, op.key)
        self.problem = AttentionProblem(op, self.mma, launch.gpu)

    def schedules(self) -> Iterator[AttentionSchedule]:
        return self.problem.schedules()

    def emit(self, schedule: AttentionSchedule) -> Plan:
        op, launch, problem, rank = self.op, self.launch, self.problem, self.op.type.rank
        tiling, splits = schedule.tiling, problem.splits(schedule)
        mma = self.mma.for_warps(tiling.warps, tiling.queries_per_warp)
        assert isinstance(mma, WarpMma)
        groups: Groups = [range(rank - 2), [rank - 2], [rank - 1]]
        query, key, value = (
            launch.input(in_whole_chunks(x, WIDEST // mma.left.bytes)).grouped(groups)
            for x in (op.query, op.key, op.value)
        )
        scores = Formulas(launch, [op.scores], op.scores_shape)
        scores.groups = groups
        if splits == 1:
            sink, statistics = Sink.of(op, launch, groups, op.type.shape[-1:]), list[Operand]()
        else:
            sink, statistics = partial_results(op, launch, groups, splits)
        launch.threads = tiling.warps * WARP

        def body(kernel: Kernel) -> None:
            block = _TensorCoreBlock(op, problem, tiling, splits, mma, kernel, launch.threads)
            attend = block.attend_overlapped if schedule.overlaps else block.attend
            softmax = attend(query, key, value, scores).finished(
                nan_if_hidden=op.nan_if_hidden and splits == 1
            )
            block.save_statistics(softmax, statistics)
            block.save_outputs(softmax.outputs, sink)

        flops = 2 * product(op.scores_shape) * (op.query.shape[-1] + op.value.shape[-1])
        grid = [problem.batches, splits, ceil_div(problem.rows, tiling.queries)]
        whole = Plan("attention", launch, grid, body, flops)
        return whole if splits == 1 else replace(whole, finish=lambda x: combined_splits(op, *x))


def _over_quad(kind: str, values: Sequence[Scalar]) -> list[Scalar]:
    combine = larger if kind == "max" else Scalar.__add__
    for distance in (1, 2):
        values = [combine(x, shuffled(x, "xor", distance, WARP)) for x in SCALARS.evaluate(values)]
    return SCALARS.evaluate(values)


def _exp(scale: float, x: Scalar) -> Scalar:
    return CUDA_SCALARS.now((x * (scale * math.log2(math.e))).apply(NORMAL_EXP2))


@dataclass
class _TensorCoreBlock:
    op: Attention
    problem: AttentionProblem
    tiling: AttentionTiling
    splits: Size
    mma: WarpMma
    kernel: Kernel
    threads: int

    def __post_init__(self) -> None:
        problem, tiling, size = self.problem, self.tiling, self.kernel.size
        self.batch, self.split, row_block = self.kernel.place
        # The last queries have the most keys under a causal mask, so they start first.
        self.first_row = (
            size(ceil_div(problem.rows, tiling.queries)) - 1 - row_block
        ) * tiling.queries
        self.warp_row = thread_number() // WARP * tiling.queries_per_warp
        row_in_warp, self.own_column = WarpAccumulators.first()
        self.own_row = self.first_row + self.warp_row + row_in_warp
        share = size(ceil_div(ceil_div(problem.keys, tiling.keys), self.splits)) * tiling.keys
        self.first_key = self.split * share
        self.end = minimum(self.first_key + share, size(problem.keys))
        if self.op.causal:
            self.end = minimum(
                self.end, 1 if problem.is_decode else self.first_row + tiling.queries
            )
        # Scores that are only scaled stay as they are, and the exponential scales them.
        self.formula, self.scale = without_scale(self.op.scores)
        if self.formula.op != ACCUMULATOR or self.scale < 0 or self.splits != 1:
            self.formula, self.scale = self.op.scores, 1
        bytes = problem.shared_bytes(tiling)
        self.shared = SwizzledPanel.allocate(self.kernel, bytes, self.mma.alignment)

    def _start(self, query: Operand) -> OnlineSoftmax[WarpAccumulators]:
        """Starts loading the queries, and returns the softmax of no keys."""
        self._load(self._queries(query), self.first_row, self.tiling.queries, self._query_panels)
        zeros = WarpAccumulators.zeros(self.tiling.queries_per_warp, self.problem.columns, F32)
        return OnlineSoftmax.start(zeros, _over_quad, partial(_exp, self.scale))

    def _start_loading(self, operands: Sequence[Operand], steps: Sequence[Index]) -> None:
        """Starts loading the keys of one step, and perhaps the values of another."""
        for i, (operand, step) in enumerate(zip(operands, steps)):
            features, batch = (
                (self.op.key, self.op.value)[i].shape[-1],
                self.batch * self.problem.heads,
            )
            source, count = (
                matrix(self.kernel[operand], batch, self.end, features),
                self.tiling.keys,
            )
            self._load(source, self.first_key + step * count, count, self._panels(step)[i])
        instructions.end_copy_group()

    def attend(
        self, query: Operand, key: Operand, value: Operand, scores: Formulas
    ) -> OnlineSoftmax[WarpAccumulators]:
        start, count = self._start(query), self.tiling.keys

        def turn(offset: Index, carried: list[Scalar]) -> list[Scalar]:
            self.mma.publish()
            self._start_loading([key, value], [offset // count + 1] * 2)
            keys, values = self._panels(offset // count)
            masked = self._scores(
                scores, self._products(keys, self.mma.multiply), self.first_key + offset
            )
            softmax, weights = start.holding(carried).advanced(masked)
            outputs = self.mma.weigh(softmax.outputs, weights, values)
            return replace(softmax, outputs=outputs).values

        self._start_loading([key, value], [0, 0])
        return start.holding(
            fold(SCALARS, (0, self.end - self.first_key, count), start.values, turn)
        )

    def attend_overlapped(
        self, query: Operand, key: Operand, value: Operand, scores: Formulas
    ) -> OnlineSoftmax[WarpAccumulators]:
        """Does the same, but takes each step's softmax while the step before is being weighed."""
        mma, count, start = self.mma, self.tiling.keys, self._start(query)
        assert isinstance(mma, WarpGroups) and self.splits == 1
        self._start_loading([key], [0])
        self._start_loading([key, value], [1, 0])
        mma.publish(groups_left=1)
        products = self._products(self._panels(0)[0], mma.multiply)
        first, weights, scales = start.weighed(self._scores(scores, products, 0))
        held, last = len(first.values), maximum(self.end - 1, 0) // count

        def resumed(carried: list[Scalar]) -> tuple[OnlineSoftmax[WarpAccumulators], list[Scalar]]:
            # At the end of the turn before, ptxas would move this wait ahead of the exponentials.
            softmax, rest = start.holding(carried[:held]), carried[held:]
            softmax = replace(softmax, outputs=mma.settled(softmax.outputs))
            mma.publish()
            return softmax.rescaled(rest), mma.packed(weights.holding(rest[len(scales) :]))

        def turn(step: Index, carried: list[Scalar]) -> list[Scalar]:
            softmax, words = resumed(carried)
            self._start_loading([key, value], [step + 2, step + 1])
            products = self._products(self._panels(step + 1)[0], partial(mma.start, lag=None))
            outputs = mma.start_weighing(softmax.outputs, words, self._panels(step)[1], None)
            masked = self._scores(scores, mma.settled(products, lag=1), (step + 1) * count)
            softmax, later, factors = replace(softmax, outputs=outputs).weighed(masked)
            return [*softmax.values, *factors, *later.values]

        carried = [*first.values, *scales, *weights.values]
        softmax, words = resumed(fold(SCALARS, (0, last, 1), carried, turn))
        outputs = mma.start_weighing(softmax.outputs, words, self._panels(last)[1], 0)
        return replace(softmax, outputs=outputs)

    @property
    def _query_panels(self) -> list[SwizzledPanel]:
        return [self.shared.below(i * self.tiling.queries) for i in range(self.problem.key_panels)]

    def _panels(self, step: Index) -> tuple[list[SwizzledPanel], list[SwizzledPanel]]:
        """Returns the panels of a step's keys, and those of its values."""
        problem, tiling = self.problem, self.tiling
        count = problem.key_panels + problem.value_panels
        first = tiling.queries * problem.key_panels + step % BUFFERS * count * tiling.keys
        both = [self.shared.below(first + i * tiling.keys) for i in range(count)]
        return both[: problem.key_panels], both[problem.key_panels :]

    def _load(
        self, source: GlobalMatrix, first: Index, count: int, panels: Sequence[SwizzledPanel]
    ) -> None:
        loader = Loader(source, lambda row: first + row, count, self.threads, self.mma.left)
        for i, panel in enumerate(panels):
            finish = loader.start(panel, i * loader.k_size)
            finish()

    def _queries(self, query: Operand) -> GlobalMatrix:
        kernel, problem, features = self.kernel, self.problem, self.op.query.shape[-1]
        if not problem.is_decode:
            return matrix(kernel[query], self.batch, kernel.size(problem.rows), features)
        first = self.batch * problem.heads
        heads = matrix(kernel[query.grouped([[], [0], [2]])], 0, first + problem.heads, features)
        return GlobalMatrix(heads.memory, lambda row: heads.row(first + row))

    def _products(
        self, keys: Sequence[SwizzledPanel], multiply: Callable[..., WarpAccumulators]
    ) -> WarpAccumulators:
        accs = WarpAccumulators.zeros(self.tiling.queries_per_warp, self.tiling.keys, F32)
        for i, (left, right) in enumerate(zip(self._query_panels, keys)):
            chunks = min(self.problem.key_chunks - i * CHUNKS, CHUNKS)
            accs = multiply(accs, left.below(self.warp_row), right, chunks=chunks)
        return accs

    def _scores(
        self, formulas: Formulas, products: WarpAccumulators, first_key: Index
    ) -> WarpAccumulators:
        """Applies the scores' formula to the products.

        Past an edge, a mask is read at that edge.
        """
        own_key, last_row = first_key + self.own_column, self.kernel.size(self.problem.rows) - 1
        positions = {
            row: self.problem.position(self.batch, minimum(self.own_row + row, last_row))
            for row in products.own_rows
        }
        keys = {column: minimum(own_key + column, self.end - 1) for column in products.own_columns}

        def score(row: int, column: int, total: Scalar) -> Scalar:
            at = [*positions[row], keys[column]]
            return formulas.evaluate(self.kernel, [self.formula], at, None, accs=[total])[0]

        def stop(query: Index) -> Index:
            return minimum(self.end, query + 1) if self.op.causal else self.end

        def hidden() -> list[Scalar]:
            visible = {row: integer(stop(x) - own_key, I32) for row, (_, x) in positions.items()}
            return [select(visible[row] > at, x, -math.inf) for (row, at), x in scores.at.items()]

        scores = products.mapped(score)
        is_edge = below(stop(self.first_row), first_key + products.columns)
        return scores.holding(changed_if(SCALARS, is_edge, scores.values, hidden))

    def save_statistics(
        self, softmax: OnlineSoftmax[WarpAccumulators], statistics: Sequence[Operand]
    ) -> None:
        for operand, by_row in zip(statistics, (softmax.peaks, softmax.sums)):
            for row, value in by_row.items():
                batch, _ = self.problem.position(self.batch, self.own_row + row)
                for _ in if_below(self.own_column, 1):
                    for _ in if_below(self.own_row + row, self.kernel.size(self.problem.rows)):
                        self.kernel[operand].store([batch, self.split, 0], value)

    def save_outputs(self, outputs: WarpAccumulators, sink: Sink) -> None:
        parked = SharedAccumulators(
            self.shared.start, self.tiling.queries, self.problem.columns, F32
        )
        parked.save(outputs, self.warp_row, 0)
        rows = self.kernel.size(self.problem.rows) - self.first_row
        columns = self.kernel.size(self.op.type.shape[-1])

        def finish(kernel: Kernel) -> None:
            for row, column, accs in parked.each_vector(kernel, self.threads, rows, columns):
                position = self.problem.position(self.batch, self.first_row + row)
                sink.store(kernel, [*position, column], accs)

        at_width(self.kernel, sink.width, finish)
