"""The schedule of the loop nest that matmul, direct convolution and the distances share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Op
from torchkiln.ir.index import Index, index_product
from torchkiln.ir.sizes import Size, ceil_div, largest_divisor
from torchkiln.lowering.cpu.gemm.encodings import Elements
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.kernels.family import estimated

Loops = Sequence[tuple[Index, Index]]  # Nested loops, each as its count and stride.

# Finishing a tile from its registers unrolls the epilogue, which takes longer to compile. That pays
# only in a large op whose K is so short that the epilogue is a fair share of the time.
_MOST_STEPS_TO_UNROLL = 160
_LEAST_FLOPS_TO_UNROLL = 1 << 21


@dataclass(frozen=True)
class GemmSchedule:
    tile: TileShape
    block: tuple[int, ...]  # The rows that share a pass over the weights, along each axis.
    k_block: int  # The most steps of K that a tile takes before the next tile has its turn.
    prefetching_tiles: int  # How many tiles share the work of prefetching the next panel.
    unrolls_epilogue: bool  # If it is light and K is one block, run it from the registers.
    keeps_blocks: bool = False  # Workers share a block only if there are too few blocks.
    fuses_prologue: bool = False
    prefetches_rows: bool = False  # Those of the next block.
    prefetches_result: bool = False
    packs_in_scratch: bool = False  # Each panel in turn, where the weights are not constants.


def gemm_schedule(
    machine: Machine,
    tile: RegisterTile,
    block: Sequence[int],
    k_loops: Sequence[tuple[Any, Any]],
    flops: Size,
    prefetching_tiles: int,
    **flags: bool,
) -> GemmSchedule:
    """Completes a schedule with the best guess at how to block K and run the epilogue."""
    k_block = machine.weight_block_bytes // (tile.columns * F32.bytes)
    blocks, steps = (trip_count(loops) for loops in split_k(k_loops, k_block))
    is_short = blocks == 1 and isinstance(steps, int) and steps <= _MOST_STEPS_TO_UNROLL
    unrolls = is_short and estimated(flops) >= _LEAST_FLOPS_TO_UNROLL
    return GemmSchedule(tile.shape, tuple(block), k_block, prefetching_tiles, unrolls, **flags)


def for_few_rows(schedule: GemmSchedule, machine: Machine, tile: RegisterTile) -> GemmSchedule:
    """Shrinks the blocks of K where few rows share the weights, so that each stays in L1."""
    is_plain = isinstance(tile.encoding, Elements) and not (
        schedule.unrolls_epilogue or schedule.prefetches_rows
    )
    is_few = math.prod(schedule.block) <= machine.few_rows
    return replace(schedule, k_block=schedule.k_block // 4) if is_plain and is_few else schedule


def with_variations(schedule: GemmSchedule) -> Iterator[GemmSchedule]:
    """Yields the schedule, and then each that differs from it in one of its smaller choices."""
    yield schedule
    yield replace(schedule, k_block=schedule.k_block // 4)
    yield replace(schedule, k_block=schedule.k_block * 4)
    yield replace(schedule, prefetching_tiles=0)
    yield replace(schedule, unrolls_epilogue=not schedule.unrolls_epilogue)
    yield replace(schedule, keeps_blocks=not schedule.keeps_blocks)
    yield replace(schedule, prefetches_result=not schedule.prefetches_result)
    yield replace(schedule, fuses_prologue=False)


def leaves_cache(machine: Machine, op: Op) -> bool:
    """Returns whether the op's result is so large that its stores need a prefetch."""
    return estimated(op.type.count) * op.type.dtype.bytes > machine.l2_bytes // 2


def trip_count(loops: Loops) -> Index:
    return index_product(count for count, _ in loops)


def split_k(k_loops: Loops, limit: int) -> tuple[Loops, Loops]:
    """Splits K's loops into outer ones, and inner ones of about `limit` steps at most."""
    steps = 1
    for level in reversed(range(len(k_loops))):
        count, stride = k_loops[level]
        if not isinstance(count, int):
            break
        if steps * count > limit:
            part = largest_divisor(count, limit // steps, ceil_div(limit // steps, 4)) or count
            outer, inner = (count // part, stride * part), (part, stride)
            return [*k_loops[:level], outer], [
                *[inner] * (part > 1 or steps == 1),
                *k_loops[level + 1 :],
            ]
        steps *= count
    return [], k_loops
