"""Many rows times int4 weights. The weights go from shared memory to `mma` by a shift and a mask.

One `mma` in int8 sums one block of K exactly. Its two scales then add it to an f32 accumulator.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from torchkiln.analysis.layout import Groups
from torchkiln.common.dtypes import F32, I8, I32
from torchkiln.common.gpus import WARP
from torchkiln.dialect import BlockMatmul
from torchkiln.dialect.scalar import Scalar, select
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import product
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.cuda.mma import TensorCores
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.cuda.vectors import CUDA_SCALARS, CudaVectors
from torchkiln.lowering.gpu.gemm import Gemm, Operands, TiledGemm
from torchkiln.lowering.gpu.int4_gemv import LOW_HALVES
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import BlockTile
from torchkiln.lowering.gpu.operands import (
    CHUNKS,
    ROW_BYTES,
    Chunk,
    GlobalMatrix,
    Row,
    below,
    in_whole_chunks,
    matrix,
)
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import WIDEST, load_aligned, split
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Buffer
from torchkiln.lowering.kernels.vectors import wrap

_BLOCKS = ROW_BYTES // BlockMatmul.BLOCK  # In a step.
# A sum that starts from these bits is a float already, and needs no slow conversion.
_BIAS, _BIAS_BITS = 1.5 * 2**23, 0x4B400000

_ByBlock = Callable[[Index, Index], list[Scalar]]  # From a row and a step, a value for each block.


@dataclass(frozen=True)
class _ScaledMatrix(GlobalMatrix):
    tables: tuple[_ByBlock, ...] = ()


def _by_block(table: Buffer, rows: Index, blocks: int) -> _ByBlock:
    """Reads a contiguous `table[row, block]`. Past its last block, the values are zero."""
    lanes = math.gcd(blocks, _BLOCKS)

    def values(row: Index, step: Index) -> list[Scalar]:
        found = []
        for block in (step * _BLOCKS + i for i in range(0, _BLOCKS, lanes)):
            at = minimum(row, rows - 1) * blocks + minimum(block, blocks - lanes)
            vector = load_aligned(table.memory, at, lanes).widened()
            own = split(CudaVectors(lanes).now(vector), lanes)
            found += own if lanes == _BLOCKS else [select(below(block, blocks), x, 0) for x in own]
        return CUDA_SCALARS.evaluate(found)

    return values


class _Int4Cores(TensorCores):
    """A panel of weights has a chunk for each block, and leaves its other chunks unused."""

    most_accumulators = 32
    _place: tuple[BlockTile, Index, Index, Index]

    def __init__(self) -> None:
        super().__init__(I8, I8)
        self.total = F32
        self.products_per_cycle //= 3  # The scales take longer than the products.

    def at_step(
        self, tile: BlockTile, step: Index, warp_row: Index, warp_column: Index
    ) -> _Int4Cores:
        placed = copy.copy(self)
        placed._place = tile, step, warp_row, warp_column
        return placed

    def multiply(
        self,
        accs: WarpAccumulators,
        left: SwizzledPanel,
        right: SwizzledPanel,
        chunks: int = CHUNKS,
    ) -> WarpAccumulators:
        (tile, step, warp_row, warp_column), (own_row, own_column) = self._place, accs.first()
        lane, sums = thread_number() % WARP, accs.holding(accs.values)
        steps, starts, scales = (
            {x: table(operand.row_of(first + x), step) for x in own}
            for operand, first, own in (
                (tile.left, warp_row + own_row, accs.own_rows),
                (tile.right, warp_column + own_column, accs.own_columns),
            )
            for table in cast(_ScaledMatrix, operand.source).tables
        )
        packed = {
            column: instructions.load_matrices(right.chunk(lane % 8, lane // 8, column))
            for column in range(0, accs.columns, 8)
        }
        for block, row in itertools.product(range(_BLOCKS), range(0, accs.rows, 16)):
            inputs = instructions.load_matrices(left.chunk(lane % 16, lane // 16 + 2 * block, row))
            for column, words in packed.items():
                word = wrap(words[block], I32)
                weights = CUDA_SCALARS.values([word & LOW_HALVES, (word >> 4) & LOW_HALVES])
                places = [(row + r, column + c) for r in (0, 8) for c in (0, 1)]
                biases = [starts[r][block] + _BIAS_BITS for r, _ in places]
                for (r, c), dot in zip(
                    places, instructions.multiply_add(I8, inputs, weights, biases)
                ):
                    scale = steps[r][block] * scales[c][block]
                    total = (dot.bitcast(F32) - _BIAS).apply("fma", scale, sums.at[r, c])
                    sums.at[r, c] = CUDA_SCALARS.now(total)
        return sums


@dataclass(frozen=True, kw_only=True)
class _Int4Gemm(Gemm):
    op: BlockMatmul

    def sources(self, launch: GpuLaunch) -> Operands:
        op, blocks = self.op, cast(int, self.op.rhs_scales.shape[1])
        left = launch.input(in_whole_chunks(op.lhs, WIDEST)).grouped(self._groups)
        right = launch.input(op.rhs)
        tables = [
            launch.input(x, lambda _: False) for x in (op.lhs_scales, op.lhs_sums, op.rhs_scales)
        ]

        def of_batch(kernel: Kernel, _batch: Index) -> tuple[GlobalMatrix, GlobalMatrix]:
            rows, columns = kernel.size(self.rows), kernel.size(self.parts * self.columns)

            def weights(column: Index) -> Row:
                def chunk(k: Index) -> Chunk:
                    block = k // ROW_BYTES * _BLOCKS + (nth := k % ROW_BYTES // WIDEST)
                    present = below(column, columns) & below(nth, _BLOCKS) & below(block, blocks)
                    return Chunk((column * blocks + block) * WIDEST, present)

                return chunk

            inputs = matrix(kernel[left], 0, rows, self.k_size)
            *own, scales = (
                _by_block(kernel[x], n, blocks) for x, n in zip(tables, (rows, rows, columns))
            )
            packed = replace(kernel[right].memory, dtype=I8)
            return (
                _ScaledMatrix(inputs.memory, inputs.row, tables=tuple(own)),
                _ScaledMatrix(packed, weights, tables=(scales,)),
            )

        return of_batch

    @property
    def _groups(self) -> Groups:
        return [[], range(self.op.type.rank - 1), [-1]]

    def sink(self, launch: GpuLaunch) -> Sink:
        return Sink.of(self.op, launch, self._groups, [self.columns])


def match(op: BlockMatmul, launch: CudaLaunch) -> TiledGemm | None:
    *rows, columns = op.type.shape
    if 0 in rows:
        return None
    gemm = _Int4Gemm(
        op=op,
        name="matmul_int4",
        mma=_Int4Cores(),
        batches=1,
        rows=product(rows),
        columns=columns,
        k_size=op.lhs.shape[-1],
        parts=op.parts,
    )
    return TiledGemm(gemm, launch)
