"""Listing the schedules of attention on tensor cores.

A single query leaves too few blocks. Then the heads that share keys count as its rows, and the keys
are split among blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchkiln.analysis.layout import heads_sharing, locate
from torchkiln.common.gpus import WARP, AttentionTiling, TensorCoreGpu
from torchkiln.dialect import Attention
from torchkiln.dialect.scalar import tensors_in
from torchkiln.ir.index import Index
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size, ceil_div, larger, product, smaller
from torchkiln.lowering.cuda.epilogue import SharedAccumulators
from torchkiln.lowering.cuda.wgmma import WarpGroups
from torchkiln.lowering.gpu.mma import Mma
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES
from torchkiln.lowering.gpu.vectors import WIDEST
from torchkiln.lowering.kernels.family import at_least_if_dynamic, estimated

BUFFERS = 2  # One step's keys and values load while another's are used.
_TILE = 16  # Of `mma`, in rows. `ldmatrix` loads as many columns.
_MOST_ACCUMULATORS = 160  # In one thread, where its warp has one tile of queries.
_FEW_QUERIES = 64  # A block takes more only if the card stays busy.
_LEAST_DYNAMIC_ROWS = 64  # The example may be far smaller than real inputs.
_LEAST_KEYS_PER_SPLIT = 128
_BLOCKS_WITH_SPLITS = 4  # On each multiprocessor.


@dataclass(frozen=True)
class AttentionSchedule:
    tiling: AttentionTiling
    most_splits: int  # Of a single query's keys, among blocks.
    overlaps: bool = False  # Each step's softmax with the product of the step before.


class AttentionProblem:
    def __init__(self, op: Attention, mma: Mma, gpu: TensorCoreGpu) -> None:
        features, outputs = op.query.shape[-1], op.value.shape[-1]
        if not (isinstance(features, int) and isinstance(outputs, int)) or 0 in op.type.shape:
            raise NoMatch("the size of its heads is dynamic or zero")
        self._op, self._mma, self._gpu = op, mma, gpu
        element = mma.left.bytes
        self.key_chunks = ceil_div(features * element, 2 * WIDEST) * 2
        self.key_panels = ceil_div(self.key_chunks, CHUNKS)
        self.columns = outputs + -outputs % _TILE
        self.value_panels = ceil_div(self.columns * element, ROW_BYTES)
        self.keys, self.is_decode = op.key.shape[-2], op.type.shape[-2] == 1
        layouts = (locate(x)[1].grouped([range(x.rank - 2)]) for x in (op.key, op.value))
        self.heads = heads_sharing(*layouts) if self.is_decode else 1
        self.rows = self.heads * op.type.shape[-2]
        self.batches = product(op.type.shape[:-2]) // self.heads

    def position(self, batch: Index, row: Index) -> list[Index]:
        """Returns a row's position as a batch and a query of the op."""
        return [batch * self.heads + row, 0] if self.is_decode else [batch, row]

    def shared_bytes(self, tiling: AttentionTiling) -> int:
        rows = tiling.queries * self.key_panels
        rows += BUFFERS * tiling.keys * (self.key_panels + self.value_panels)
        return max(rows * ROW_BYTES, SharedAccumulators.bytes(tiling.queries, self.columns))

    def _fits(self, tiling: AttentionTiling, more_columns: int = 0) -> bool:
        # Registers hold the outputs, the scores, and an element of each mask for each score.
        columns = (
            self.columns + more_columns + tiling.keys * (1 + len(tensors_in([self._op.scores])))
        )
        most = (
            _MOST_ACCUMULATORS if tiling.queries_per_warp == _TILE else self._mma.most_accumulators
        )
        has_registers = tiling.queries_per_warp * columns // WARP <= most
        return has_registers and self.shared_bytes(tiling) <= self._gpu.shared_bytes

    def schedules(self) -> Iterator[AttentionSchedule]:
        """Lists the schedules.

        The best guess is the largest tiling that is at least half full and keeps the card busy.
        """
        gpu, batches = self._gpu, estimated(self.batches)
        rows = at_least_if_dynamic(self.rows, _LEAST_DYNAMIC_ROWS)
        if not (fitting := [tiling for tiling in gpu.attention_tilings if self._fits(tiling)]):
            raise NoMatch("its heads are too wide for a block")

        def is_full(tiling: AttentionTiling) -> bool:
            is_busy = batches * ceil_div(rows, tiling.queries) >= gpu.multiprocessors
            return tiling.queries < 2 * rows and (is_busy or tiling.queries <= _FEW_QUERIES)

        for tiling in (next(filter(is_full, fitting), fitting[-1]), *fitting):
            blocks = estimated(self.batches * ceil_div(self.rows, tiling.queries))
            if self.is_decode and (most := _BLOCKS_WITH_SPLITS * gpu.multiprocessors // blocks) > 1:
                yield AttentionSchedule(tiling, most)
            if self._may_overlap(tiling):
                yield AttentionSchedule(tiling, 1, overlaps=True)
            yield AttentionSchedule(tiling, 1)

    def _may_overlap(self, tiling: AttentionTiling) -> bool:
        is_async = isinstance(
            self._mma.for_warps(tiling.warps, tiling.queries_per_warp), WarpGroups
        )
        # The first step always runs, and would read a mask even if there were no keys.
        is_safe = range_of(self.keys).low > 0 or not tensors_in([self._op.scores])
        has_steps = self.keys not in range(2 * tiling.keys + 1) and not self.is_decode
        return is_async and is_safe and has_steps and self._fits(tiling, tiling.keys * 3 // 4)

    def splits(self, schedule: AttentionSchedule) -> Size:
        if schedule.most_splits == 1:
            return 1
        return smaller(larger(ceil_div(self.keys, _LEAST_KEYS_PER_SPLIT), 1), schedule.most_splits)
