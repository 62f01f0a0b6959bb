"""GEMV: one row times panels of weights, which is as fast as the weights come from memory.

A core fetches a quarter more from several places at once than from one, so each panel is read as
several streams.
"""

from dataclasses import dataclass

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.dialect.scalar import Scalar, combine
from torchkiln.ir.index import Index
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise.rematerialization import rematerialize
from torchkiln.lowering.cpu.gemm.micro.interface import Rows
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold
from torchkiln.lowering.kernels.memory import Memory

_AHEAD_BYTES = 1024

_ROUNDS = 2


@dataclass(frozen=True)
class GemvSchedule:
    tile: TileShape
    streams: int  # The places from which a panel is read at once.
    prefetches_weights: bool
    rematerializes_row: bool


def rematerialize_row(launch: CpuLaunch, row: Tensor) -> None:
    """Computes the maps that make the row in each workgroup, and so uses few workgroups."""
    rematerialize(launch, row, 1 if row.dtype.is_float else 2)
    launch.rounds = _ROUNDS


def multiply_row(
    schedule: GemvSchedule,
    tile: RegisterTile,
    row: Rows,
    weights: Memory,
    start: Index,
    k_size: Index,
) -> list[Scalar]:
    """Returns the product of the row and the panel at `start`."""
    vectors, length = weights.vectors, k_size // schedule.streams
    each = len(tile.zeros(1))
    line, ahead = (size // weights.dtype.bytes for size in (CACHE_LINE, _AHEAD_BYTES))

    def step(k: Index, sums: list[Scalar]) -> list[Scalar]:
        element, at = row.start_of(0) + k * row.stride, start + k * tile.columns
        return sums[each:] + tile.advance(sums[:each], row.memory, [element], weights, at)

    def step_each(k: Index, sums: list[Scalar]) -> list[Scalar]:
        for own in (k + stream * length for stream in range(schedule.streams)):
            for at in range(0, tile.columns, line) if schedule.prefetches_weights else ():
                weights.prefetch(start + own * tile.columns + (at + ahead), is_near=True)
            sums = step(own, sums)
        return sums

    sums = fold(vectors, (0, length, 1), tile.zeros(1) * 2, step_each)  # Two sets take turns.
    sums = fold(vectors, (length * schedule.streams, k_size, 1), sums, step)
    joined = [combine(tile.reduction, x, y) for x, y in zip(sums, sums[each:])]
    return tile.accs(vectors, vectors.evaluate(joined), 1)
