"""The matmul kernel. A workgroup multiplies a block of rows by panels of packed weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Matmul, build
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import Shape, ceil_div, round_up
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise.prologues import load_each, streams_of
from torchkiln.lowering.cpu.gemm.gemv import GemvSchedule, multiply_row, rematerialize_row
from torchkiln.lowering.cpu.gemm.loops import Block, Finished, GemmLoops, Piece, Pieces, points_of
from torchkiln.lowering.cpu.gemm.matmul_schedule import MatmulProblem, matmul_schedules
from torchkiln.lowering.cpu.gemm.micro import micro_kernel_for
from torchkiln.lowering.cpu.gemm.micro.interface import Rows
from torchkiln.lowering.cpu.gemm.panels import pack_in_scratch, share_with_lookups
from torchkiln.lowering.cpu.gemm.register_tile import pitch_for
from torchkiln.lowering.cpu.gemm.schedule import GemmSchedule
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Epilogue, Point, vectors_along
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.prologues import Prologue


def match(op: Matmul, launch: CpuLaunch) -> "CpuMatmul":
    micro = micro_kernel_for(launch.machine, op)
    problem = MatmulProblem(op, micro, micro.left_operand(op), op.rhs, op.parts)
    return CpuMatmul(problem, launch, f"matmul{micro.suffix}")


@dataclass
class CpuMatmul(Family[GemmSchedule | GemvSchedule]):
    NAME = "matmul"

    problem: MatmulProblem
    launch: CpuLaunch
    label: str

    def schedules(self) -> Iterator[GemmSchedule | GemvSchedule]:
        return matmul_schedules(self.problem, self.launch.machine)

    def emit(self, schedule: GemmSchedule | GemvSchedule) -> Plan:
        problem = self.problem
        emitter = _MatmulEmitter(problem, self.launch, schedule)

        def finish(_results: list[Tensor]) -> list[Tensor]:
            if problem.parts == 1 and isinstance(problem.op, Matmul) and emitter.packed:
                share_with_lookups(problem.rhs, emitter.packed)
            return []

        grid = [emitter.batches, ceil_div(emitter.rows, emitter.block.rows)]
        return Plan(self.label, self.launch, grid, emitter.body, problem.flops, finish=finish)


class _MatmulEmitter:
    """Binds the kernel's buffers when it is made, and writes its code in `body`."""

    def __init__(
        self, problem: MatmulProblem, launch: CpuLaunch, schedule: GemmSchedule | GemvSchedule
    ) -> None:
        self.schedule, self.micro, self.parts = schedule, problem.micro, problem.parts
        self.tile = tile = problem.micro.tile(schedule.tile)
        is_unpacked = isinstance(schedule, GemmSchedule) and schedule.packs_in_scratch
        self.packed = (
            None
            if is_unpacked
            else tile.encoding.pack_matrix(problem.rhs, tile.columns, problem.parts)
        )
        self.batches, self.rows, self.columns = problem.sizes
        self.panels, self.steps = (
            ceil_div(self.columns, tile.columns // self.parts),
            problem.steps(tile),
        )
        self.k_size = estimated(problem.lhs.shape[-1])
        op = problem.micro.corrected(problem.op, problem.rhs)
        self.source = self._left_operand(problem, launch)
        batch = op.type.shape[: len(problem.groups[0])]
        self.weights = (
            _weights(launch, self.packed, batch, 3)
            if self.packed
            else _weights(launch, problem.rhs, batch, 2)
        )
        self.epilogue = Epilogue(launch, op, problem.groups)
        self.block = Block(tile, schedule.block if isinstance(schedule, GemmSchedule) else [1])
        keeps_blocks = isinstance(schedule, GemmSchedule) and schedule.keeps_blocks
        self.pieces = Pieces(launch, self.block, estimated(self.steps), self.panels, keeps_blocks)

    def _left_operand(self, problem: MatmulProblem, launch: CpuLaunch) -> Operand | Prologue:
        schedule, lhs = self.schedule, problem.lhs
        if isinstance(schedule, GemmSchedule) and schedule.fuses_prologue:
            return Prologue(launch, lhs, problem.groups)
        if isinstance(schedule, GemvSchedule) and schedule.rematerializes_row:
            rematerialize_row(launch, lhs)
        whole = build.broadcast(lhs, (*problem.op.type.shape[:-1], lhs.shape[-1]))
        return launch.input(whole, self.micro.reads).grouped(problem.groups)

    def body(self, kernel: Kernel) -> None:
        schedule, most = self.schedule, self.block.rows
        first_row = kernel.place[1] * most
        is_even = isinstance(self.rows, int) and self.rows % most == 0
        count = most if is_even else minimum(kernel.size(self.rows) - first_row, most)
        left = self._block_of_rows(kernel, first_row, count)
        memory, pieces = self._panels(kernel)
        finish = partial(self._finish, kernel, first_row)
        if isinstance(schedule, GemvSchedule):
            for panel, start, *_ in pieces:
                place = (memory, start, kernel.size(self.steps))
                finish(panel, [([0], multiply_row(schedule, self.tile, left, *place))])
            return
        steps, is_light = [(kernel.size(self.steps), left.stride)], self.epilogue.is_light
        prefetch = partial(self._prefetch, schedule, kernel, first_row)
        GemmLoops(kernel, schedule, self.block, left.memory, steps, memory, is_light).run(
            pieces,
            [count],
            lambda row: left.start_of(row[0]),
            finish,
            prefetch if schedule.prefetches_result or self._streams(schedule) else None,
        )

    def _panels(self, kernel: Kernel) -> tuple[Memory, Iterator[Piece]]:
        """Returns the memory that holds packed weights, and a loop over this workgroup's pieces."""
        weights, batch, columns = kernel[self.weights], kernel.place[0], self.tile.columns
        if self.packed:
            return weights.memory, self.pieces.own(kernel, lambda x: weights.at.offset([batch, x]))
        scratch = kernel.scratch(F32, round_up(self.k_size, self.tile.lanes) * columns)

        def packed() -> Iterator[Piece]:
            sizes = self.k_size, kernel.size(self.columns)
            for piece in self.pieces.own(kernel, lambda _: 0):
                pack_in_scratch(weights, batch, piece.panel * columns, sizes, scratch, columns)
                following = weights.at.offset([batch, 0, (piece.panel + 1) * columns])
                yield piece._replace(upcoming=(weights.memory, following))

        return scratch, packed()

    def _block_of_rows(self, kernel: Kernel, first_row: Index, count: Index) -> Rows:
        source, batch, most = self.source, kernel.place[0], self.block.rows
        if isinstance(source, Prologue):
            return _staged(kernel, source, [batch, first_row], count, most, self.k_size)
        matrix, stride = kernel[source], kernel.size(source.layout.stride(-1) or 0)
        is_even = source.layout.starts_rows_at_multiples(4)
        rows = Rows(
            matrix.memory, lambda i: matrix.at.offset([batch, first_row + i]), stride, is_even
        )
        return self.micro.prepare(kernel, rows, count, most, self.k_size)

    def _finish(self, kernel: Kernel, first_row: Index, panel: Index, finished: Finished) -> None:
        placed = [([kernel.place[0], first_row + row], sums) for (row,), sums in finished]
        self.epilogue.store_each(kernel, points_of(kernel, placed, panel, self.columns, self.parts))

    def _streams(self, schedule: GemmSchedule) -> list[Operand]:
        streams = streams_of(self.source) if schedule.prefetches_rows else []
        return [x for x in streams if x.layout.stride(-1) == 1]

    def _prefetch(
        self,
        schedule: GemmSchedule,
        kernel: Kernel,
        first_row: Index,
        panel: Index,
        at: list[Index],
    ) -> None:
        """Fetches what a row is about to store, and this panel's share of a row of the next
        block.
        """
        batch, row, width = kernel.place[0], first_row + at[0], self.tile.columns // self.parts
        if schedule.prefetches_result:
            self.epilogue.prefetch(kernel, [batch, row], panel * width, width)
        for stream in self._streams(schedule):
            line = CACHE_LINE // stream.dtype.bytes
            share = ceil_div(self.k_size, line * estimated(self.panels)) * line
            for column in loop(0, share, line):
                kernel[stream].prefetch([batch, row + self.block.rows, panel * share + column])


def _staged(
    kernel: Kernel, prologue: Prologue, start: list[Index], count: Index, most: int, k_size: int
) -> Rows:
    """Computes the prologue of `count` rows into scratch."""
    (batch, first_row), pitch = start, pitch_for(k_size)
    block = kernel.scratch(F32, most * pitch)
    for row in loop(0, count):
        for columns in vectors_along(kernel.vectors, k_size):
            points = [Point([batch, first_row + row, at], mask) for at, mask in columns]
            for (at, _), value in zip(columns, load_each(kernel, prologue, points)):
                block.store(row * pitch + at, value)
    return Rows(block, lambda row: row * pitch, 1)


def _weights(launch: CpuLaunch, weights: Tensor, batch: Shape, rank: int) -> Operand:
    """Binds the weights, with one batch axis before their own `rank` axes."""
    shape = (*batch, *weights.shape[-rank:])
    spread = build.broadcast(weights, shape) if batch else build.reshape(weights, shape)
    own = ([axis] for axis in range(len(batch), len(shape)))
    return launch.input(spread).grouped([range(len(batch)), *own])
