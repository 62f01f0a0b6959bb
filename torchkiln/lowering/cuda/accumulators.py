"""A warp's accumulators, as `mma` holds them: in tiles of 16 × 8.

With g = lane // 4 and t = lane % 4, a thread has rows g and g + 8 of each tile, and columns 2t and
2t + 1.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from torchkiln.common.dtypes import DType
from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import number
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda.vectors import CUDA_SCALARS
from torchkiln.lowering.gpu.mma import Accumulators
from torchkiln.lowering.gpu.threads import thread_number

QUAD = 4  # The threads that share a row.


@dataclass(frozen=True)
class WarpAccumulators(Accumulators):
    rows: int
    columns: int

    @staticmethod
    def zeros(rows: int, columns: int, dtype: DType) -> WarpAccumulators:
        own_columns = [tile + i for tile in range(0, columns, 8) for i in (0, 1)]
        places = itertools.product(range(0, rows, 8), own_columns)
        return WarpAccumulators(
            dict.fromkeys(places, number(0, dtype)), CUDA_SCALARS, rows, columns
        )

    @staticmethod
    def first() -> tuple[Index, Index]:
        lane = thread_number() % WARP
        return lane // QUAD, lane % QUAD * 2
