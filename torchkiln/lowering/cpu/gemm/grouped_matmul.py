"""The matmul of a mixture of experts. A workgroup takes one panel of one expert, and its rows."""

from collections.abc import Iterator
from dataclasses import replace

from torchkiln.dialect import GroupedMatmul
from torchkiln.ir.index import Index, minimum, to_index
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, GemmLoops, Piece, points_of
from torchkiln.lowering.cpu.gemm.micro.floats import Fma, in_f32
from torchkiln.lowering.cpu.gemm.panels import pack
from torchkiln.lowering.cpu.gemm.schedule import GemmSchedule, gemm_schedule
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_BLOCK_TILES = 16


class CpuGroupedMatmul(Family[GemmSchedule]):
    NAME = "grouped_matmul"

    def __init__(self, op: GroupedMatmul, launch: CpuLaunch) -> None:
        self.op, self.launch, self.lhs = op, launch, in_f32(op.lhs)
        self.micro = Fma(launch.machine)
        if 0 in op.rhs.shape:
            raise NoMatch("an operand is empty")

    def schedules(self) -> Iterator[GemmSchedule]:
        (rows, columns), (groups, k_size, _) = self.op.type.shape, self.op.rhs.shape
        usual = ceil_div(estimated(rows), estimated(groups))
        for tile in self.micro.tiles(estimated(columns)):
            block, sharers = _BLOCK_TILES * tile.rows, min(tile.count(usual), _BLOCK_TILES)
            best = gemm_schedule(self.launch.machine, tile, [block], [(k_size, 1)], 0, sharers)
            yield from (best, replace(best, prefetching_tiles=0))

    def emit(self, schedule: GemmSchedule) -> Plan:
        op, launch, tile = self.op, self.launch, self.micro.tile(schedule.tile)
        packed, block = pack(op.rhs, tile.columns), Block(tile, schedule.block)
        source = launch.input(self.lhs, lambda layout: layout.stride(-1) == 1)
        weights, offsets = launch.input(packed).grouped([[0], [1]]), launch.input(op.offsets)
        epilogue, columns, k_size = (
            Epilogue(launch, op, each_axis(2)),
            op.type.shape[1],
            op.rhs.shape[1],
        )

        def body(kernel: Kernel) -> None:
            (group, panel), matrix, packs = kernel.place, kernel[source], kernel[weights]
            start, stop = (
                to_index(kernel.vectors.number(kernel[offsets].element([group + i])))
                for i in (0, 1)
            )
            loops = GemmLoops(
                kernel, schedule, block, matrix.memory, [(kernel.size(k_size), 1)], packs.memory
            )

            def multiply(first: Index) -> None:
                def finish(_panel: Index, finished: Finished) -> None:
                    rows = [([first + row], sums) for (row,), sums in finished]
                    epilogue.store_each(kernel, points_of(kernel, rows, panel, columns))

                loops.run(
                    iter([Piece(panel, packs.at.offset([group, panel]))]),
                    [minimum(stop - first, block.rows)],
                    lambda row: matrix.at.offset([first + row[0], 0]),
                    finish,
                )

            for first in loop(start, stop, block.rows):
                multiply(first)

        return Plan(self.NAME, launch, packed.shape[:2], body, 2 * op.work)
