"""Choosing a product's tile and how many ways its depth is split, by an estimate in cycles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torchkiln.common.gpus import SMALLEST_TILING, Gpu, Tiling
from torchkiln.lowering.gpu.mma import Multiplier
from torchkiln.lowering.gpu.operands import ROW_BYTES

# Rough figures for one multiprocessor of an A100. They have not been fitted to timings.
_CACHE_BYTES_PER_CYCLE = 32
_SHARED_BYTES_PER_CYCLE = 128
_LOAD_LATENCY = 600
_LAUNCH_CYCLES = 3000
_TOTAL_BYTES = 4
_LEAST_STEPS_PER_SPLIT = 2
_MANY_ROWS = 1 << 14
_WORTH_A_KERNEL = 1.2


class Schedule(NamedTuple):
    tiling: Tiling
    splits: int


def _whole(count: int, each: int) -> int:
    return -(-count // each)


@dataclass(frozen=True)
class Chooser:
    """For `batches` products, `steps` panels deep. `columns` counts every part."""

    gpu: Gpu
    multiplier: Multiplier
    batches: int
    columns: int
    steps: int
    may_split: bool

    def best(self, rows: int) -> Schedule:
        return min(self._schedules(), key=lambda schedule: self.cycles(schedule, rows))

    def handover(self, schedule: Schedule, rows: int) -> tuple[int, Schedule] | None:
        """The most rows for `schedule`, and the schedule for more, if that is enough of a gain."""
        large = self.best(max(rows, _MANY_ROWS))
        while rows < _MANY_ROWS:
            if self.cycles(schedule, 2 * rows) > _WORTH_A_KERNEL * self.cycles(large, 2 * rows):
                return rows, large
            rows *= 2
        return None

    def _schedules(self) -> Iterator[Schedule]:
        most = self.steps // _LEAST_STEPS_PER_SPLIT
        splits = [count for count in self.gpu.splits if count <= most and self.may_split]
        most_totals = self.multiplier.most_totals
        fitting = [x for x in self.gpu.tilings if x.totals_per_thread <= most_totals]
        for tiling in fitting or [SMALLEST_TILING]:
            yield from (Schedule(tiling, count) for count in splits or [1])

    def _step_cycles(self, tiling: Tiling) -> float:
        depth = ROW_BYTES // self.multiplier.left.bytes
        multiplier = self.multiplier.for_tiling(tiling)
        limits = (
            tiling.rows * tiling.columns * depth / multiplier.products_per_cycle,
            (tiling.rows + tiling.columns) * ROW_BYTES / _CACHE_BYTES_PER_CYCLE,
            multiplier.rows_read(tiling) * ROW_BYTES / _SHARED_BYTES_PER_CYCLE,
            _LOAD_LATENCY / multiplier.steps_ahead(tiling),
        )
        return max(limits) + sum(limits) / 8  # They never overlap perfectly.

    def cycles(self, schedule: Schedule, rows: int) -> float:
        tiling, splits = schedule
        tiles = self.batches * _whole(rows, tiling.rows) * _whole(self.columns, tiling.columns)
        storing = tiling.rows * tiling.columns * _TOTAL_BYTES / _CACHE_BYTES_PER_CYCLE
        block = _LOAD_LATENCY + _whole(self.steps, splits) * self._step_cycles(tiling) + storing
        waves = _whole(tiles * splits, self.gpu.multiprocessors)
        return waves * block + (_LAUNCH_CYCLES + waves * storing if splits > 1 else 0)
