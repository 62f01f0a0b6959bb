"""cdist and pdist on the matmul's register tile, with |a - b|ᵖ in place of a · b."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchkiln.common.cpus import Machine
from torchkiln.dialect import Distance, build
from torchkiln.dialect.scalar import Scalar, combine
from torchkiln.ir.index import Index, maximum, minimum
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, GemmLoops, Piece
from torchkiln.lowering.cpu.gemm.matmul import CpuMatmul
from torchkiln.lowering.cpu.gemm.matmul_schedule import MatmulProblem
from torchkiln.lowering.cpu.gemm.micro.floats import Fma, in_f32
from torchkiln.lowering.cpu.gemm.panels import pack
from torchkiln.lowering.cpu.gemm.register_tile import AccumulatorBuffer, RegisterTile, TileShape
from torchkiln.lowering.cpu.gemm.schedule import GemmSchedule, gemm_schedule
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Epilogue
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import Vectors

_SPARE_REGISTERS = 3  # For the difference and its sign mask.
_BLOCK_TILES = (8, 2)


def match(op: Distance, launch: CpuLaunch) -> Family[Any]:
    micro = _DistanceMicroKernel(launch.machine, op)
    problem = MatmulProblem(op, micro, in_f32(op.lhs), build.move_axis(op.rhs, -1, -2))
    return _Pdist(problem, launch) if op.condensed else CpuMatmul(problem, launch, "cdist")


class _DistanceMicroKernel(Fma):
    def __init__(self, machine: Machine, op: Distance) -> None:
        super().__init__(machine, _SPARE_REGISTERS)
        self._op = op

    def tiles(self, columns: int, parts: int = 1) -> list[RegisterTile]:
        if self._op.p not in (0, 1, 2, 3, 0.5, float("inf")):
            return [self.tile(TileShape(1, 1))]  # Each term calls pow(), so registers gain nothing.
        return super().tiles(columns)

    def tile(self, shape: TileShape) -> RegisterTile:
        return replace(super().tile(shape), step=self._step, reduction=self._op.reduction)

    def _step(self, _vectors: Vectors, total: Scalar, left: Scalar, right: Scalar) -> Scalar:
        return combine(self._op.reduction, total, self._op.term(left, right))


@dataclass
class _Pdist(Family[GemmSchedule]):
    """Computes only the panels that reach above the diagonal."""

    NAME = "pdist"

    problem: MatmulProblem
    launch: CpuLaunch

    def schedules(self) -> Iterator[GemmSchedule]:
        machine, (count, k_size) = self.launch.machine, self.problem.lhs.shape
        for tile, tiles in itertools.product(
            self.problem.micro.tiles(estimated(count)), _BLOCK_TILES
        ):
            yield gemm_schedule(machine, tile, [tiles * tile.rows], [(k_size, 1)], 0, tiles)

    def emit(self, schedule: GemmSchedule) -> Plan:
        op, launch, points = self.problem.op, self.launch, self.problem.lhs
        tile, (block_rows,) = self.problem.micro.tile(schedule.tile), schedule.block
        packed, (count, k_size) = pack(self.problem.rhs, tile.columns), points.shape
        source = launch.input(points, lambda layout: layout.stride(-1) == 1)
        weights = launch.input(packed).grouped([[0]])
        epilogue = Epilogue(launch, op, [[0]], aligned=False)

        def body(kernel: Kernel) -> None:
            vectors, total, first_row = (
                kernel.vectors,
                kernel.size(count),
                kernel.place[0] * block_rows,
            )
            matrix, packs = kernel[source], kernel[weights]
            parked = AccumulatorBuffer(tile, kernel.scratch(tile.dtype, tile.columns))

            def finish(panel: Index, rows: Finished) -> None:
                for (row,), accs in rows:
                    finish_row(panel, row, accs)

            def finish_row(panel: Index, row_in_block: Index, accs: Sequence[Scalar]) -> None:
                parked.save([0], accs)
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
            block, steps = Block(tile, schedule.block), [(kernel.size(k_size), 1)]
            GemmLoops(kernel, schedule, block, matrix.memory, steps, packs.memory).run(
                (Piece(panel, packs.at.offset([panel])) for panel in panels),
                [minimum(total - first_row, block_rows)],
                lambda row: matrix.at.offset([first_row + row[0], 0]),
                finish,
            )

        return Plan(
            "pdist", launch, [ceil_div(count, block_rows)], body, 3 * op.type.count * k_size
        )
