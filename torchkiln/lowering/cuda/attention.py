"""Attention in one kernel. A block takes some queries through the keys, with an online softmax.

One query leaves too few blocks. Then the heads that share keys count as its rows, and the keys are
split among blocks, whose results a map combines.
"""

import math
from collections.abc import Sequence

from torchkiln.common.dtypes import F32, I32
from torchkiln.common.gpus import WARP, AttentionTiling
from torchkiln.dialect import Attention, build
from torchkiln.dialect.scalar import ACCUMULATOR, Scalar, read, select, substitute, tensors_in
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size, ceil_div, larger, product, smaller
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.finishing import Sink, Stage
from torchkiln.lowering.cuda.launch import CudaLaunch, at_width
from torchkiln.lowering.cuda.loading import Loader, Source, in_whole_chunks, matrix
from torchkiln.lowering.cuda.multiplying import Totals
from torchkiln.lowering.cuda.panels import CHUNKS, ROW_BYTES, Panel
from torchkiln.lowering.cuda.product import multiplier_for
from torchkiln.lowering.cuda.softmax import OnlineSoftmax
from torchkiln.lowering.cuda.vectors import SCALARS, WIDEST, Width, lanes_for
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.launch import Kernel, Operand
from torchkiln.lowering.kernels.layout import Run, locate
from torchkiln.lowering.kernels.vectors import integer

_BUFFERS = 2  # One step's keys and values load while another's are used.
_MOST_TOTALS = 160  # In one thread, where its warp has the fewest queries.
_LEAST_KEYS_PER_SPLIT = 128
_BLOCKS_WITH_SPLITS = 4  # On each multiprocessor.


def lower(op: Attention, launch: CudaLaunch) -> list[Tensor]:
    return _AttentionKernel(op, launch).run()


def _heads_sharing(*tensors: Tensor) -> int:
    """How many batches in a row have the same keys and values."""
    layouts = (locate(x)[1].grouped([range(x.rank - 2)]).axes[0] for x in tensors)
    last = [runs[-1] if runs else Run(1, 0) for runs in layouts]
    return math.gcd(*(x.size if x.stride == 0 and isinstance(x.size, int) else 1 for x in last))


class _AttentionKernel:
    def __init__(self, op: Attention, launch: CudaLaunch) -> None:
        self.op, self.launch = op, launch
        self.multiplier = multiplier_for(op.query, op.key)
        features, outputs = op.query.shape[-1], op.value.shape[-1]
        if not (isinstance(features, int) and isinstance(outputs, int)) or 0 in op.type.shape:
            raise NoMatch("the size of its heads is dynamic or zero")
        element = self.multiplier.left.bytes
        self.key_chunks = -(-features * element // (2 * WIDEST)) * 2
        self.columns = outputs + -outputs % 16
        self.key_panels = -(-self.key_chunks // CHUNKS)
        self.value_panels = -(-self.columns * element // ROW_BYTES)
        self.keys, self.one_query = op.key.shape[-2], op.type.shape[-2] == 1
        self.heads = _heads_sharing(op.key, op.value) if self.one_query else 1
        self.rows = self.heads * op.type.shape[-2]
        self.batches = product(op.type.shape[:-2]) // self.heads
        self.tiling = self._choose_tiling()
        self.splits = self._choose_splits()

    def _shared_bytes(self, tiling: AttentionTiling) -> int:
        rows = tiling.queries * self.key_panels
        rows += _BUFFERS * tiling.keys * (self.key_panels + self.value_panels)
        return max(rows * ROW_BYTES, Stage.bytes(tiling.queries, self.columns))

    def _has_registers(self, tiling: AttentionTiling) -> bool:
        """For the outputs, the scores, and an element of each mask for each score."""
        columns = self.columns + tiling.keys * (1 + len(tensors_in([self.op.scores])))
        totals = tiling.queries_per_warp * columns // WARP
        return totals <= max(
            self.multiplier.most_totals, _MOST_TOTALS * (tiling.queries_per_warp == 16)
        )

    def _choose_tiling(self) -> AttentionTiling:
        """The largest that fits, and that leaves no multiprocessor idle."""
        gpu, rows = self.launch.gpu, self.launch.estimate(self.rows)
        rows = rows if isinstance(self.rows, int) else max(rows, 2 * WARP)
        fitting = [
            tiling
            for tiling in gpu.attention_tilings
            if self._shared_bytes(tiling) <= gpu.shared_bytes and self._has_registers(tiling)
        ]
        if not fitting:
            raise NoMatch("its heads are too wide for a block")

        def fills(tiling: AttentionTiling) -> bool:
            blocks = self.launch.estimate(self.batches) * -(-rows // tiling.queries)
            is_enough = blocks >= gpu.multiprocessors or tiling.queries <= 2 * WARP
            return is_enough and tiling.queries < 2 * rows

        return next(filter(fills, fitting), fitting[-1])

    def _choose_splits(self) -> Size:
        blocks = self.launch.estimate(self.batches * ceil_div(self.rows, self.tiling.queries))
        most = _BLOCKS_WITH_SPLITS * self.launch.gpu.multiprocessors // blocks
        if not self.one_query or most < 2:
            return 1
        return smaller(larger(ceil_div(self.keys, _LEAST_KEYS_PER_SPLIT), 1), most)

    def _position(self, batch: Index, row: Index) -> list[Index]:
        """Of a row, as a batch and a query of the op."""
        return [batch * self.heads + row, 0] if self.one_query else [batch, row]

    def run(self) -> list[Tensor]:
        op, launch, rank = self.op, self.launch, self.op.type.rank
        groups = [range(rank - 2), [rank - 2], [rank - 1]]
        chunk = WIDEST // self.multiplier.left.bytes
        self.query, self.key, self.value = (
            launch.input(in_whole_chunks(x, chunk)).grouped(groups)
            for x in (op.query, op.key, op.value)
        )
        self.scores = Formulas(launch, [op.scores], op.scores_shape)
        self.scores.groups = groups
        self.statistics: list[Operand] = []
        if self.splits == 1:
            self.sink = Sink.of(op, launch, groups, op.type.shape[-1:])
        else:
            parts = TensorType(build.replaced(op.type.shape, -2, self.splits), F32)
            each = parts.with_shape(build.replaced(parts.shape, -1, 1))
            saved, *self.statistics = (
                launch.temporary(type).grouped(groups) for type in (parts, each, each)
            )
            self.sink = Sink(
                lambda kernel, at, sums: kernel[saved].store(
                    [at[0], kernel.place[1], at[2]], *sums
                ),
                Width.dividing(op.type.shape[-1:], lanes_for([F32])),
            )
        launch.threads = self.tiling.warps * WARP
        launch.note(self.tiling)
        grid = [self.batches, self.splits, ceil_div(self.rows, self.tiling.queries)]
        flops = 2 * product(op.scores_shape) * (op.query.shape[-1] + op.value.shape[-1])
        results = launch.run("attention", grid, self._body, flops)
        return [] if self.splits == 1 else [self._combined(*results)]

    def _combined(self, outputs: Tensor, peaks: Tensor, sums: Tensor) -> Tensor:
        weight = read(sums) * (read(peaks) - read(peaks).reduce("max")).apply("exp")
        total = (weight * read(outputs)).reduce("sum") / weight.reduce("sum").max(1)
        (value,) = substitute([self.op.epilogue], lambda x: total if x.op == ACCUMULATOR else None)
        finished, axis = value.reinterpreted(self.op.type.dtype), outputs.rank - 2
        return build.compute_all(outputs.shape, [], [finished], [axis], "attention_splits")[0]

    def _load(self, source: Source, first: Index, count: int, panels: Sequence[Panel]) -> None:
        dtype, threads = self.multiplier.left, self.launch.threads
        loader = Loader(source, lambda row: first + row, count, threads, dtype)
        for number_, panel in enumerate(panels):
            loader.start(panel, number_ * loader.depth)()

    def _queries(self, kernel: Kernel, batch: Index) -> Source:
        buffer, features = kernel[self.query], self.op.query.shape[-1]
        if not self.one_query:
            return matrix(buffer, batch, kernel.size(self.rows), features)
        by_head = Operand(
            self.query.binding, self.query.dtype, self.query.layout.grouped([[], [0], [2]])
        )
        heads = matrix(kernel[by_head], 0, (batch + 1) * self.heads, features)
        return Source(heads.memory, lambda row: heads.row(batch * self.heads + row))

    def _body(self, kernel: Kernel) -> None:
        op, tiling, (batch, split, block) = self.op, self.tiling, kernel.place
        # The last queries have the most keys under a causal mask, so they start first.
        block = kernel.size(ceil_div(self.rows, tiling.queries)) - 1 - block
        first_row, warp_row = (
            block * tiling.queries,
            thread_number() // WARP * tiling.queries_per_warp,
        )
        share = kernel.size(ceil_div(ceil_div(self.keys, tiling.keys), self.splits)) * tiling.keys
        first_key = split * share
        end = minimum(first_key + share, kernel.size(self.keys))
        if op.causal:
            end = minimum(end, 1 if self.one_query else first_row + tiling.queries)

        shared = Panel.allocate(kernel, self._shared_bytes(tiling))
        queries = [shared.below(i * tiling.queries) for i in range(self.key_panels)]

        def panels(step: Index) -> tuple[list[Panel], list[Panel]]:
            count = self.key_panels + self.value_panels
            first = shared.below(
                tiling.queries * self.key_panels + step % _BUFFERS * count * tiling.keys
            )
            both = [first.below(i * tiling.keys) for i in range(count)]
            return both[: self.key_panels], both[self.key_panels :]

        def start_loading(step: Index) -> None:
            for operand, tensor, own in zip(
                (self.key, self.value), (op.key, op.value), panels(step)
            ):
                source = matrix(kernel[operand], batch * self.heads, end, tensor.shape[-1])
                self._load(source, first_key + step * tiling.keys, tiling.keys, own)
            instructions.end_copy_group()

        start = OnlineSoftmax.start(tiling.queries_per_warp, self.columns)

        def turn(offset: Index, carried: list[Scalar]) -> list[Scalar]:
            step = offset // tiling.keys
            instructions.wait_for_copies()
            instructions.barrier()
            start_loading(step + 1)
            keys, values = panels(step)
            products = Totals.zeros(tiling.queries_per_warp, tiling.keys, F32)
            for i, (left, right) in enumerate(zip(queries, keys)):
                chunks = min(self.key_chunks - i * CHUNKS, CHUNKS)
                products = self.multiplier.multiply(products, left.below(warp_row), right, chunks)
            scores = self._scores(kernel, products, first_row + warp_row, first_key + offset, end)
            softmax, weights = start.holding(carried).advanced(scores)
            return softmax.with_outputs(
                self.multiplier.weigh(softmax.outputs, weights, values)
            ).values

        self._load(self._queries(kernel, batch), first_row, tiling.queries, queries)
        start_loading(0)
        turns = (0, end - first_key, tiling.keys)
        softmax = start.holding(fold(SCALARS, turns, start.values, turn)).finished()
        self._save_statistics(kernel, softmax, first_row + warp_row)
        stage = Stage(shared.start, tiling.queries, self.columns, F32)
        stage.save(softmax.outputs, warp_row, 0)

        def finish(kernel: Kernel) -> None:
            rows, columns = kernel.size(self.rows) - first_row, kernel.size(op.type.shape[-1])
            for row, column, totals in stage.each_vector(
                kernel, self.launch.threads, rows, columns
            ):
                self.sink.store(kernel, [*self._position(batch, first_row + row), column], totals)

        at_width(kernel, self.sink.width, finish)

    def _scores(
        self, kernel: Kernel, products: Totals, warp_row: Index, first_key: Index, end: Index
    ) -> Totals:
        own_row, own_column = Totals.first()
        own_key, last_row = first_key + own_column, kernel.size(self.rows) - 1
        positions, visible = {}, {}
        for row in products.own_rows:
            positions[row] = self._position(
                kernel.place[0], minimum(warp_row + own_row + row, last_row)
            )
            stop = minimum(end, positions[row][1] + 1) if self.op.causal else end
            visible[row] = integer(stop - own_key, I32)
        keys = {column: minimum(own_key + column, end - 1) for column in products.own_columns}

        def score(row: int, column: int, total: Scalar) -> Scalar:
            position = [*positions[row], keys[column]]
            (value,) = self.scores.evaluate(
                kernel, [self.op.scores], position, None, totals=[total]
            )
            return select(visible[row] > column, value, -math.inf)

        return products.mapped(score)

    def _save_statistics(self, kernel: Kernel, softmax: OnlineSoftmax, warp_row: Index) -> None:
        own_row, own_column = Totals.first()
        for operand, by_row in zip(self.statistics, (softmax.peaks, softmax.sums)):
            for row, value in by_row.items():
                for _ in if_below(own_column, 1):
                    for _ in if_below(warp_row + own_row + row, kernel.size(self.rows)):
                        batch, _ = self._position(kernel.place[0], warp_row + own_row + row)
                        kernel[operand].store([batch, kernel.place[1], 0], value)
