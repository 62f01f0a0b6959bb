"""Vulkan's `VK_KHR_cooperative_matrix`: a subgroup multiplies square fragments of f16 into f32.

Which thread holds which element is the driver's secret, so the accumulators reach the epilogue
through shared memory.
"""

import itertools

from torch_mlir import ir

from torchkiln.common.dtypes import F16, F32
from torchkiln.dialect.scalar import number
from torchkiln.ir.builder import create, parse_type, value_of
from torchkiln.ir.index import Index, RuntimeIndex, index_value
from torchkiln.lowering.gpu.mma import Accumulators, BlockTile
from torchkiln.lowering.gpu.operands import CHUNKS
from torchkiln.lowering.gpu.simt import ACROSS, DOWN, RegisterBlocks, SharedPanel
from torchkiln.lowering.gpu.threads import SHARED, barrier, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.vectors import wrap

_THREADS = DOWN * ACROSS
_LANES, _PITCH = (
    4,
    CHUNKS + 2,
)  # Of a chunk, and in chunks. Rows must start at multiples of 16 bytes.


def _stride(count: int) -> ir.Attribute:
    return ir.IntegerAttr.get(parse_type("index"), count)


class CooperativeMatrices(RegisterBlocks):
    """Each of its accumulators is a whole fragment. Its steps along K are those of f32."""

    products_per_cycle = 512

    def __init__(self, side: int, subgroup: int) -> None:
        super().__init__(F32)
        self._side, self._subgroups = side, _THREADS // subgroup
        self._across = 1 << (self._subgroups.bit_length() - 1) // 2

    def with_whole_rows(self) -> RegisterBlocks:
        return RegisterBlocks(F32)

    def _type(self, element: str, role: str) -> ir.Type:
        return parse_type(f'!gpu.mma_matrix<{self._side}x{self._side}x{element}, "{role}Op">')

    def corner(self) -> tuple[Index, Index]:
        group = RuntimeIndex(value_of("gpu.subgroup_id", [], parse_type("index")))
        return group // self._across * self._side, group % self._across * self._side

    def zeros(self, rows: int, columns: int) -> Accumulators:
        zero = SCALARS.number(number(0, F32))
        fragment = value_of("gpu.subgroup_mma_constant_matrix", [zero], self._type("f32", "C"))
        own_rows = range(0, rows, self._side * self._subgroups // self._across)
        places = itertools.product(own_rows, range(0, columns, self._side * self._across))
        return Accumulators(dict.fromkeys(places, wrap(fragment, F32)), SCALARS)

    def _load(self, panel: SharedPanel, row: Index, chunk: int, role: str) -> ir.Value:
        operands = [panel.memory.memref, index_value(row * _PITCH + chunk)]
        flags = {"transpose": ir.UnitAttr.get()} if role == "B" else {}
        type = self._type("f16", role)
        return value_of(
            "gpu.subgroup_mma_load_matrix", operands, type, leadDimension=_stride(_PITCH), **flags
        )

    def multiplied(self, accs: Accumulators, left: SharedPanel, right: SharedPanel) -> Accumulators:
        (first_row, first_column), sums = self.corner(), SCALARS.values(accs.values)
        for chunk in range(0, CHUNKS, self._side // _LANES):
            lefts = {x: self._load(left, first_row + x, chunk, "A") for x in accs.own_rows}
            rights = {x: self._load(right, first_column + x, chunk, "B") for x in accs.own_columns}
            sums = [
                value_of("gpu.subgroup_mma_compute", [lefts[row], rights[column], x], x.type)
                for (row, column), x in zip(accs.at, sums)
            ]
        return accs.holding([wrap(x, F32) for x in sums])

    def compute(self, kernel: Kernel, tile: BlockTile) -> None:
        rows, columns = extents = tile.tiling.rows, tile.tiling.columns
        panels = [SharedPanel(kernel, F16, count, _LANES, _PITCH) for count in extents]
        accs = self.over_k(extents, panels, (tile.left, tile.right), (tile.first_step, tile.steps))
        parked, (first_row, first_column) = (
            kernel.scratch(F32, rows * columns, SHARED),
            self.corner(),
        )
        for (row, column), fragment in zip(accs.at, SCALARS.values(accs.values)):
            place = index_value((first_row + row) * columns + first_column + column)
            operands = [fragment, parked.memref, place]
            create("gpu.subgroup_mma_store_matrix", operands, leadDimension=_stride(columns))
        barrier()
        each = columns // tile.parts
        for flat in loop(thread_number(), rows * each, _THREADS):
            for _ in if_below(own_row := flat // each, tile.rows):
                for _ in if_below(own_column := flat % each, tile.columns):
                    starts = range(0, columns, each)
                    sums = [parked.element(own_row * columns + own_column + x) for x in starts]
                    tile.store(kernel, own_row, own_column, sums)
