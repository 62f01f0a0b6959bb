"""How attention is divided among blocks.

One query leaves too few. Then the heads that share keys count as its rows, and the keys are split.
"""

import math

from torchkiln.analysis.layout import Run, locate
from torchkiln.common.gpus import WARP, AttentionTiling
from torchkiln.dialect import Attention
from torchkiln.dialect.scalar import tensors_in
from torchkiln.ir.index import Index
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size, ceil_div, larger, product, smaller
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cuda.epilogue import Parked
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.gpu.mma import Multiplier
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES
from torchkiln.lowering.gpu.vectors import WIDEST

BUFFERS = 2  # One step's keys and values load while another's are used.
_TILE = 16  # Of `mma`, in rows. `ldmatrix` loads as many columns.
_MOST_TOTALS = 160  # In one thread, where its warp has one tile of queries.
_FEW_QUERIES = 64  # A block takes more only if the card stays busy.
_LEAST_DYNAMIC_ROWS = 64  # The example may be far smaller than real inputs.
_LEAST_KEYS_PER_SPLIT = 128
_BLOCKS_WITH_SPLITS = 4  # On each multiprocessor.


def _heads_sharing(*tensors: Tensor) -> int:
    """How many batches in a row have the same keys and values."""
    layouts = (locate(x)[1].grouped([range(x.rank - 2)]).axes[0] for x in tensors)
    last = [runs[-1] if runs else Run(1, 0) for runs in layouts]
    return math.gcd(*(x.size if x.stride == 0 and isinstance(x.size, int) else 1 for x in last))


class AttentionSchedule:
    def __init__(self, op: Attention, multiplier: Multiplier, launch: CudaLaunch) -> None:
        features, outputs = op.query.shape[-1], op.value.shape[-1]
        if not (isinstance(features, int) and isinstance(outputs, int)) or 0 in op.type.shape:
            raise NoMatch("the size of its heads is dynamic or zero")
        self._op, self._multiplier, self._launch = op, multiplier, launch
        element = multiplier.left.bytes
        self.key_chunks = -(-features * element // (2 * WIDEST)) * 2
        self.key_panels = -(-self.key_chunks // CHUNKS)
        self.columns = outputs + -outputs % _TILE
        self.value_panels = -(-self.columns * element // ROW_BYTES)
        self.keys, self.one_query = op.key.shape[-2], op.type.shape[-2] == 1
        self.heads = _heads_sharing(op.key, op.value) if self.one_query else 1
        self.rows = self.heads * op.type.shape[-2]
        self.batches = product(op.type.shape[:-2]) // self.heads
        self.tiling = self._choose_tiling()
        self.row_blocks = ceil_div(self.rows, self.tiling.queries)
        self.splits = self._choose_splits()

    def position(self, batch: Index, row: Index) -> list[Index]:
        """Of a row, as a batch and a query of the op."""
        return [batch * self.heads + row, 0] if self.one_query else [batch, row]

    def shared_bytes(self, tiling: AttentionTiling) -> int:
        rows = tiling.queries * self.key_panels
        rows += BUFFERS * tiling.keys * (self.key_panels + self.value_panels)
        return max(rows * ROW_BYTES, Parked.bytes(tiling.queries, self.columns))

    def _fits(self, tiling: AttentionTiling) -> bool:
        # Registers hold the outputs, the scores, and an element of each mask for each score.
        columns = self.columns + tiling.keys * (1 + len(tensors_in([self._op.scores])))
        most = _MOST_TOTALS if tiling.queries_per_warp == _TILE else self._multiplier.most_totals
        has_registers = tiling.queries_per_warp * columns // WARP <= most
        return has_registers and self.shared_bytes(tiling) <= self._launch.gpu.shared_bytes

    def _choose_tiling(self) -> AttentionTiling:
        """The largest that fits, that is at least half full, and that keeps the card busy."""
        gpu, (batches, rows) = (
            self._launch.gpu,
            map(self._launch.estimate, (self.batches, self.rows)),
        )
        rows = rows if isinstance(self.rows, int) else max(rows, _LEAST_DYNAMIC_ROWS)
        if not (fitting := [tiling for tiling in gpu.attention_tilings if self._fits(tiling)]):
            raise NoMatch("its heads are too wide for a block")

        def is_full(tiling: AttentionTiling) -> bool:
            is_busy = batches * -(-rows // tiling.queries) >= gpu.multiprocessors
            return tiling.queries < 2 * rows and (is_busy or tiling.queries <= _FEW_QUERIES)

        return next(filter(is_full, fitting), fitting[-1])

    def _choose_splits(self) -> Size:
        blocks = self._launch.estimate(self.batches * self.row_blocks)
        most = _BLOCKS_WITH_SPLITS * self._launch.gpu.multiprocessors // blocks
        if not self.one_query or most < 2:
            return 1
        return smaller(larger(ceil_div(self.keys, _LEAST_KEYS_PER_SPLIT), 1), most)
