"""One row times panels of weights, which is as fast as the weights come from memory.

A core fetches a quarter more from several places at once than from one, so each panel is read as
several streams.
"""

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.dialect.scalar import Scalar, combine
from torchkiln.ir.index import Index
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise.rematerialization import recompute
from torchkiln.lowering.cpu.gemm.micro.interface import Rows
from torchkiln.lowering.cpu.gemm.register_tile import Tile
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold
from torchkiln.lowering.kernels.memory import Memory

_STREAMS = 8
_AHEAD_BYTES = 1024

_ROUNDS = 2


def take_in_row(launch: CpuLaunch, row: Tensor) -> None:
    """With the maps that make it. Each workgroup repeats those, so there are few workgroups."""
    recompute(launch, row, 1 if row.dtype.is_float else 2)
    launch.rounds = _ROUNDS
    launch.note("one row")


def multiply_row(
    tile: Tile, row: Rows, weights: Memory, start: Index, depth: Index, *, prefetches: bool
) -> list[Scalar]:
    """By the panel at `start`."""
    vectors, length = weights.vectors, depth // _STREAMS
    each = len(tile.zeros(1))
    line, ahead = (size // weights.dtype.bytes for size in (CACHE_LINE, _AHEAD_BYTES))

    def step(k: Index, sums: list[Scalar]) -> list[Scalar]:
        element, at = row.start_of(0) + k * row.stride, start + k * tile.columns
        return sums[each:] + tile.advance(sums[:each], row.memory, [element], weights, at)

    def step_each(k: Index, sums: list[Scalar]) -> list[Scalar]:
        for own in (k + stream * length for stream in range(_STREAMS)):
            for at in range(0, tile.columns, line) if prefetches else ():
                weights.prefetch(start + own * tile.columns + (at + ahead), is_near=True)
            sums = step(own, sums)
        return sums

    sums = fold(vectors, (0, length, 1), tile.zeros(1) * 2, step_each)  # Two sets take turns.
    sums = fold(vectors, (length * _STREAMS, depth, 1), sums, step)
    joined = [combine(tile.reduction, x, y) for x, y in zip(sums, sums[each:])]
    return tile.totals(vectors, vectors.evaluate(joined), 1)
