"""cdist and pdist on the matmul tile, with |a - b|ᵖ in place of a · b."""

from collections.abc import Sequence
from dataclasses import replace

from torchkiln.dialect import Distance, build
from torchkiln.dialect.scalar import Scalar, combine
from torchkiln.ir.index import Index, maximum, minimum
from torchkiln.ir.sizes import ceil_div
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, Piece, Product
from torchkiln.lowering.cpu.gemm.matmul import plan_product
from torchkiln.lowering.cpu.gemm.micro.floats import Fma, in_f32
from torchkiln.lowering.cpu.gemm.panels import pack
from torchkiln.lowering.cpu.gemm.register_tile import Parked, Tile
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Epilogue
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import Vectors

_SPARE_REGISTERS = 3  # For the difference and its sign mask.
_BLOCK_TILES = 8


def plan(op: Distance, launch: CpuLaunch) -> Plan:
    def step(_vectors: Vectors, total: Scalar, left: Scalar, right: Scalar) -> Scalar:
        return combine(op.reduction, total, op.term(left, right))

    lhs = in_f32(op.lhs)
    tile = Tile.choose(launch.machine, launch.estimate(op.rhs.shape[-2]), spare=_SPARE_REGISTERS)
    if op.p not in (0, 1, 2, 3, 0.5, float("inf")):
        tile = replace(tile, rows=1, width=1)  # Each term calls pow(), so registers gain nothing.
    tile = replace(tile, step=step, reduction=op.reduction)
    packed = pack(build.move_axis(op.rhs, -1, -2), tile.columns)
    if op.condensed:
        return _upper_triangle(op, launch, tile, lhs, packed)
    return plan_product(op, launch, "cdist", Fma(launch.machine), tile, lhs, packed)


def _upper_triangle(
    op: Distance, launch: CpuLaunch, tile: Tile, points: Tensor, packed: Tensor
) -> Plan:
    count, depth = points.shape
    source = launch.input(points, lambda layout: layout.stride(-1) == 1)
    weights = launch.input(packed).grouped([[0]])
    epilogue = Epilogue(launch, op, [[0]], aligned=False)
    block_rows = _BLOCK_TILES * tile.rows

    def body(kernel: Kernel) -> None:
        vectors, total, first_row = kernel.vectors, kernel.size(count), kernel.place[0] * block_rows
        matrix, packs = kernel[source], kernel[weights]
        parked = Parked(tile, kernel.scratch(tile.dtype, tile.columns))

        def finish(panel: Index, rows: Finished) -> None:
            for (row,), totals in rows:
                finish_row(panel, row, totals)

        def finish_row(panel: Index, row_in_block: Index, totals: Sequence[Scalar]) -> None:
            parked.save([0], totals)
            row = first_row + row_in_block
            row_start = row * total - row * (row + 1) // 2 - row - 1
            first_column = panel * tile.columns
            stop = minimum(first_column + tile.columns, total)
            # Starting right of the diagonal makes the stores begin inside this row's pairs.
            for column in loop(maximum(first_column, row + 1), stop, tile.lanes):
                mask = vectors.mask(stop - column)
                sums = parked.memory.load(column - first_column, mask)
                epilogue.store(kernel, [row_start + column], [sums], mask)

        panels = loop((first_row + 1) // tile.columns, kernel.size(packed.shape[0]))
        block, steps = Block(tile, [block_rows]), [(kernel.size(depth), 1)]
        Product(kernel, block, matrix.memory, steps, packs.memory, block.tiles).run(
            (Piece(panel, packs.at.offset([panel])) for panel in panels),
            [minimum(total - first_row, block_rows)],
            lambda row: matrix.at.offset([first_row + row[0], 0]),
            finish,
        )

    return Plan("pdist", launch, [ceil_div(count, block_rows)], body, 3 * op.type.count * depth)
