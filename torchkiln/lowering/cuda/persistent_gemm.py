"""Hopper's matmul: a producer warp loads panels by TMA while warpgroups multiply them.

There is one block for each multiprocessor, which takes tile after tile. Each stage of its pipeline
has two mbarriers, `full` and `empty`, so the producer loads the next tile during an epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torchkiln.analysis.layout import Layout
from torchkiln.common.dtypes import I8, I32
from torchkiln.common.gpus import MOST_BUFFERS, WARP, Tiling
from torchkiln.dialect import Matmul
from torchkiln.dialect.scalar import Scalar, tensors_in
from torchkiln.ir.index import Index, if_else, is_less, minimum, to_index
from torchkiln.ir.sizes import ceil_div, smaller
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.cuda.epilogue import WarpStaging
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.cuda.tma import MAP_BYTES, MBARRIER_BYTES, Mbarrier, TensorMap
from torchkiln.lowering.cuda.wgmma import WarpGroups
from torchkiln.lowering.gpu import gemv
from torchkiln.lowering.gpu.gemm import ROW_TILES_TOGETHER
from torchkiln.lowering.gpu.matmul import MatrixGemm
from torchkiln.lowering.gpu.operands import ROW_BYTES
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.team import shuffled
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS
from torchkiln.lowering.kernels.control import branch, fold, if_below, loop, when
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Buffer
from torchkiln.lowering.kernels.vectors import integer

# TMA's coordinates have 32 bits. With rows this long, no card holds more of them than that.
_ROW_BYTES = range(2 * ROW_BYTES, 1 << 31)
_MOST_EVEN_ACCUMULATORS = 64  # That fit in an even share of the registers.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40  # Of the 3 × 168 that a block starts with.
_OWN_BUFFERS = 4  # Two operands, the result and the tensor maps.


@dataclass(frozen=True)
class PipelineSchedule:
    tiling: Tiling
    blocks: int  # The most in the grid.


def match(op: Matmul, launch: CudaLaunch) -> PersistentGemm | None:
    mma = launch.mma_for(op.lhs, op.rhs)
    is_plain = (op.lhs.dtype, op.rhs.dtype) == (mma.left, mma.right)
    row_bytes = op.lhs.shape[-1] * mma.left.bytes
    is_deep = isinstance(row_bytes, int) and row_bytes in _ROW_BYTES
    has_room = len(tensors_in([op.epilogue])) + _OWN_BUFFERS <= MOST_BUFFERS
    if not (isinstance(mma, WarpGroups) and is_plain and is_deep and has_room and op.parts <= 2):
        return None
    product = MatrixGemm.of_matmul(op, launch)
    is_strided = all(_is_strided(x.layout) for x in product.operands(launch.another()))
    is_tall = estimated(product.rows) > gemv.MOST_ROWS
    return PersistentGemm(product, mma, launch) if is_strided and is_tall else None


def _is_strided(layout: Layout) -> bool:
    batches, rows, depth = layout.axes
    return len(batches) <= 1 and len(rows) == len(depth) == 1 and rows[0].stride != 0


@dataclass
class PersistentGemm(Family[PipelineSchedule]):
    NAME = "persistent_gemm"

    product: MatrixGemm
    mma: WarpGroups
    launch: CudaLaunch

    def schedules(self) -> list[PipelineSchedule]:
        gpu = self.launch.gpu
        every = (PipelineSchedule(x, gpu.multiprocessors) for x in gpu.persistent_tilings)
        return sorted(every, key=self.cycles)

    def cycles(self, schedule: PipelineSchedule) -> float:
        model = self.product.cost_model(self.launch.gpu)
        return model.persistent_cycles(schedule.tiling, estimated(self.product.rows))

    def emit(self, schedule: PipelineSchedule) -> Plan:
        product, launch, tiling = self.product, self.launch, schedule.tiling
        operands, sink = product.operands(launch), product.sink(launch)
        tiles = product.batches * ceil_div(product.rows, tiling.rows)
        tiles *= ceil_div(product.columns, tiling.columns // product.parts)
        maps = launch.temporary(TensorType(((2 * schedule.blocks + 1) * MAP_BYTES,), I8))
        # Registers pass only between whole warpgroups, so the producer then has three idle warps.
        is_large = tiling.accumulators_per_thread > _MOST_EVEN_ACCUMULATORS
        launch.threads = tiling.threads + (4 * WARP if is_large else WARP)

        def body(kernel: Kernel) -> None:
            block = _Block(product, self.mma, schedule, kernel, kernel.size(tiles))
            # Through a shuffle, so that ptxas knows that all of a warp takes the same side.
            warp = shuffled(integer(thread_number() // WARP, I32), "idx", 0, WARP)

            def consumers() -> None:
                if is_large:
                    instructions.assembly(f"setmaxnreg.inc.sync.aligned.u32 {_CONSUMER_REGISTERS};")
                block.consume(to_index(SCALARS.number(warp)), sink)

            def producer() -> None:
                if is_large:
                    instructions.assembly(f"setmaxnreg.dec.sync.aligned.u32 {_PRODUCER_REGISTERS};")
                with when(SCALARS.number(warp.equals(tiling.warps_down))):
                    block.produce(operands, kernel[maps])

            branch(SCALARS, warp < tiling.warps_down, consumers, producer)

        return Plan(
            "persistent_matmul", launch, [smaller(tiles, schedule.blocks)], body, product.flops
        )


@dataclass
class _Block:
    product: MatrixGemm
    mma: WarpGroups
    schedule: PipelineSchedule
    kernel: Kernel
    tiles: Index

    def __post_init__(self) -> None:
        """Lays out shared memory: the panels, each warp's staging, two drafts, the mbarriers."""
        self.tiling = tiling = self.schedule.tiling
        self.steps, self.each = (
            self.kernel.size(self.product.steps),
            tiling.columns // self.product.parts,
        )
        self.stage_bytes = (tiling.rows + tiling.columns) * ROW_BYTES
        staging = tiling.buffers * self.stage_bytes
        drafts = staging + tiling.warps_down * WarpStaging.BYTES
        mbarriers = drafts + 2 * MAP_BYTES
        total = mbarriers + 2 * tiling.buffers * MBARRIER_BYTES
        self.panels = SwizzledPanel.allocate(self.kernel, total, self.mma.alignment)
        self.staging, self.drafts, self.mbarriers = (
            self.panels.start + x for x in (staging, drafts, mbarriers)
        )
        for _ in if_below(thread_number(), tiling.buffers):
            self._full(thread_number()).initialize(1)
            self._empty(thread_number()).initialize(tiling.warps_down)
        self.mma.publish()

    def _full(self, turn: Index) -> Mbarrier:
        return Mbarrier(self.mbarriers + turn % self.tiling.buffers * (2 * MBARRIER_BYTES))

    def _empty(self, turn: Index) -> Mbarrier:
        return Mbarrier(self._full(turn).place + MBARRIER_BYTES)

    def _stage(self, turn: Index) -> tuple[SwizzledPanel, SwizzledPanel]:
        tiling = self.tiling
        left = self.panels.below(turn % tiling.buffers * (tiling.rows + tiling.columns))
        return left, left.below(tiling.rows)

    def _own_tiles(self) -> Iterator[tuple[Index, Index, Index, Index]]:
        """Loops over the block's tiles. Yields each one's first turn, batch, row and column."""
        size, product, blocks = self.kernel.size, self.product, self.schedule.blocks
        down = size(ceil_div(product.rows, self.tiling.rows))
        across = size(ceil_div(product.columns, self.each))
        for number in loop(self.kernel.place[0], self.tiles, blocks):
            batch, tile = number // (down * across), number % (down * across)
            top = tile // (ROW_TILES_TOGETHER * across) * ROW_TILES_TOGETHER
            rest, height = tile - top * across, minimum(down - top, ROW_TILES_TOGETHER)
            row, column = (top + rest % height) * self.tiling.rows, rest // height * self.each
            yield number // blocks * self.steps, batch, row, column

    def produce(self, operands: tuple[Operand, Operand], maps: Buffer) -> None:
        kernel, product, tiling = self.kernel, self.product, self.tiling
        start = (instructions.global_address(maps.memory) // MAP_BYTES + 1) * MAP_BYTES
        extents = (product.rows, tiling.rows), (product.parts * product.columns, self.each)
        left, right = (
            TensorMap.build(
                kernel[operand],
                [kernel.size(x) for x in (product.batches, rows, product.k_size)],
                box,
                self.drafts + i * MAP_BYTES,
                start + (2 * kernel.place[0] + i) * MAP_BYTES,
            )
            for i, (operand, (rows, box)) in enumerate(zip(operands, extents))
        )
        for _ in if_below(thread_number() % WARP, 1):
            for first, batch, row, column in self._own_tiles():
                for step in loop(0, self.steps):
                    turn = first + step
                    full, (lefts, rights) = self._full(turn), self._stage(turn)
                    self._empty(turn).wait((turn // tiling.buffers + 1) % 2)
                    full.arrive_expecting(self.stage_bytes)
                    left.load(lefts, batch, row, step, full)
                    for part in range(product.parts):
                        own = part * kernel.size(product.columns) + column
                        right.load(rights.below(part * self.each), batch, own, step, full)

    def consume(self, warp: Index, sink: Sink) -> None:
        kernel, product, tiling, lane = (
            self.kernel,
            self.product,
            self.tiling,
            thread_number() % WARP,
        )
        zeros = WarpAccumulators.zeros(WarpStaging.ROWS, tiling.columns, self.mma.total)
        staging = WarpStaging(self.staging + warp * WarpStaging.BYTES)

        def multiply(first: Index, step: Index, sums: list[Scalar]) -> list[Scalar]:
            turn = first + step
            self._full(turn).wait(turn // tiling.buffers % 2)
            left, right = self._stage(turn)
            accs = self.mma.start(zeros.holding(sums), left.below(warp * zeros.rows), right, lag=1)
            # By now the step before has finished with its stage.
            before = self._empty(turn + (tiling.buffers - 1))
            before.arrive_unless(if_else(is_less(0, step), lane, 1))
            return accs.values

        for first, batch, row, column in self._own_tiles():
            sums = fold(SCALARS, (0, self.steps, 1), zeros.values, partial(multiply, first))
            accs, top = self.mma.settled(zeros.holding(sums)), row + warp * zeros.rows
            self._empty(first + self.steps - 1).arrive_unless(lane)
            limits = kernel.size(product.rows) - top, kernel.size(product.columns) - column
            staging.store(kernel, accs, sink, [batch, top, column], limits, product.parts)
