"""cdist and pdist on the block tile, with |a - b|ᵖ in place of a · b."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Distance
from torchkiln.dialect.scalar import CHEAP, Scalar, accumulator, combine, cost_of
from torchkiln.ir.index import Index
from torchkiln.ir.rewrite import NoMatch
from torchkiln.lowering.gpu.gemm import TiledGemm
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.matmul import MatrixGemm
from torchkiln.lowering.gpu.operands import in_whole_chunks
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.vectors import WIDEST, Width
from torchkiln.lowering.kernels.control import if_below
from torchkiln.lowering.kernels.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class _UpperTriangle(MatrixGemm):
    def if_needed(self, first_row: Index, column_end: Index) -> Iterator[None]:
        return if_below(first_row + 1, column_end)

    def sink(self, launch: GpuLaunch) -> Sink:
        pairs = Sink.of(self.op, launch, [[0]], [1])

        def store(kernel: Kernel, position: Sequence[Index], accs: Sequence[Scalar]) -> None:
            _, row, column = position
            for _ in if_below(row, column):
                start = row * kernel.size(self.rows) - row * (row + 1) // 2
                pairs.store(kernel, [start + column - row - 1], accs)

        return Sink(store, Width(1))


def match(op: Distance, launch: GpuLaunch) -> TiledGemm:
    if op.lhs.dtype.widened is not F32 or 0 in (*op.lhs.shape, *op.rhs.shape):
        raise NoMatch(f"it is empty, or there is no kernel for {op.lhs.dtype}")
    mma = launch.arithmetic(lambda total, *pair: combine(op.reduction, total, op.term(*pair)))
    # A longer term takes more registers, and one that calls pow() gains nothing from a large tile.
    cost = cost_of([op.term(accumulator(F32), accumulator(F32))])
    mma.most_accumulators = 8 if cost > CHEAP else 32 if cost > 2 else mma.most_accumulators
    # Parts of a sum add up. Parts of a maximum do not.
    adds = op.reduction == "sum"
    if not op.condensed:
        pairs = MatrixGemm.of(op, "cdist", mma, op.lhs, op.rhs, 1)
        return TiledGemm(replace(pairs, may_split=adds), launch)
    points, (count, k_size) = in_whole_chunks(op.lhs, WIDEST // F32.bytes), op.lhs.shape
    triangle = _UpperTriangle(
        op=op,
        name="pdist",
        mma=mma,
        batches=1,
        rows=count,
        columns=count,
        k_size=k_size,
        may_split=adds,
        left=points,
        right=points,
        groups=[[], [0], [1]],
    )
    return TiledGemm(triangle, launch)
