"""Listing the schedules of a tiled GEMM on a GPU, ranked by an estimate in cycles."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchkiln.common.gpus import SMALLEST_TILING, Gpu, Tiling
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.gpu.mma import Mma
from torchkiln.lowering.gpu.operands import ROW_BYTES

_ACCUMULATOR_BYTES = 4
_LEAST_STEPS_PER_SPLIT = 2
_SETUP_LATENCIES = 4  # Trips to memory, before a persistent block has its first panel.
_MANY_ROWS = 1 << 14
_WORTH_A_KERNEL = 1.2  # The speed-up on many rows that justifies a second kernel.


@dataclass(frozen=True)
class BlockSchedule:
    tiling: Tiling
    splits: int  # Of K, among blocks.
    # With dynamic rows, a call that has more than `most_rows` takes the schedule `beyond`.
    most_rows: int | None = None
    beyond: "BlockSchedule | None" = None


@dataclass(frozen=True)
class CostModel:
    """Ranks schedules for a batch of products whose K takes `steps` panels.

    `columns` counts all parts.
    """

    gpu: Gpu
    mma: Mma
    batches: int
    columns: int
    steps: int
    may_split: bool

    def schedules(self, rows: int, *, are_dynamic: bool) -> Iterator[BlockSchedule]:
        ranked = self._ranked(rows)
        if are_dynamic and (paired := self._with_handover(ranked[0], rows)):
            yield paired
        yield from ranked

    def _ranked(self, rows: int) -> list[BlockSchedule]:
        most = self.steps // _LEAST_STEPS_PER_SPLIT
        splits = [count for count in self.gpu.splits if count <= most and self.may_split]
        most_accumulators = self.mma.most_accumulators
        tilings = [x for x in self.gpu.tilings if x.accumulators_per_thread <= most_accumulators]
        pairs = itertools.product(tilings or [SMALLEST_TILING], splits or [1])
        return sorted(itertools.starmap(BlockSchedule, pairs), key=lambda x: self.cycles(x, rows))

    def _with_handover(self, usual: BlockSchedule, rows: int) -> BlockSchedule | None:
        """Adds a second schedule for many more rows, if that is much faster there."""
        large = self._ranked(max(rows, _MANY_ROWS))[0]
        while rows < _MANY_ROWS:
            if self.cycles(usual, 2 * rows) > _WORTH_A_KERNEL * self.cycles(large, 2 * rows):
                return replace(usual, most_rows=rows, beyond=large)
            rows *= 2
        return None

    def _step_limits(self, tiling: Tiling) -> tuple[float, ...]:
        gpu, k_size = self.gpu, ROW_BYTES // self.mma.left.bytes
        mma = self.mma.for_tiling(tiling)
        return (
            tiling.rows * tiling.columns * k_size / mma.products_per_cycle,
            (tiling.rows + tiling.columns) * ROW_BYTES / gpu.cache_bytes_per_cycle,
            mma.rows_read(tiling) * ROW_BYTES / gpu.shared_bytes_per_cycle,
            gpu.load_latency_cycles / mma.steps_ahead(tiling),
        )

    def _step_cycles(self, tiling: Tiling) -> float:
        limits = self._step_limits(tiling)
        return max(limits) + sum(limits) / 8  # They never overlap perfectly.

    def _tiles(self, tiling: Tiling, rows: int) -> int:
        return self.batches * ceil_div(rows, tiling.rows) * ceil_div(self.columns, tiling.columns)

    def _storing_cycles(self, tiling: Tiling) -> float:
        return tiling.rows * tiling.columns * _ACCUMULATOR_BYTES / self.gpu.cache_bytes_per_cycle

    def cycles(self, schedule: BlockSchedule, rows: int) -> float:
        gpu, tiling, splits = self.gpu, schedule.tiling, schedule.splits
        multiplying = ceil_div(self.steps, splits) * self._step_cycles(tiling)
        block = gpu.load_latency_cycles + multiplying + (storing := self._storing_cycles(tiling))
        waves = ceil_div(self._tiles(tiling, rows) * splits, gpu.multiprocessors)
        return waves * block + (gpu.launch_cycles + waves * storing if splits > 1 else 0)

    def persistent_cycles(self, tiling: Tiling, rows: int) -> float:
        """Estimates blocks whose loads overlap all else, once they have built their tensor maps."""
        tile = self.steps * max(self._step_limits(tiling)) + self._storing_cycles(tiling)
        waves = ceil_div(self._tiles(tiling, rows), self.gpu.multiprocessors)
        return _SETUP_LATENCIES * self.gpu.load_latency_cycles + waves * tile
