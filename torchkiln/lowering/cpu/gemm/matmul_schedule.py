"""Listing the schedules of a matrix multiplication."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchkiln.analysis.layout import Groups, locate
from torchkiln.common.cpus import MOST_SCRATCH, Machine
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Fused
from torchkiln.ir.constants import array_of
from torchkiln.ir.sizes import Size, ceil_div, largest_divisor, product, round_up
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise.prologues import prologue_pays
from torchkiln.lowering.cpu.gemm.gemv import GemvSchedule
from torchkiln.lowering.cpu.gemm.micro.floats import Fma
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile
from torchkiln.lowering.cpu.gemm.schedule import (
    GemmSchedule,
    for_few_rows,
    gemm_schedule,
    leaves_cache,
    with_variations,
)
from torchkiln.lowering.kernels.family import at_least_if_dynamic, estimated

_MOST_BLOCK_ROWS = 288
_LEAST_DYNAMIC_ROWS = 128
# Where the rows outweigh the weights, blocks are short, and each prefetches the next one's rows.
_SHORT_ROWS = 42
_LEAST_SHORT_BLOCKS = 9
_MOST_SHORT_WEIGHTS = 3  # As a multiple of the L2 cache.


@dataclass(frozen=True)
class MatmulProblem:
    """`lhs[..., M, K]` times `rhs[..., K, parts * N]`, finished by the op's epilogue."""

    op: Fused
    micro: MicroKernel
    lhs: Tensor
    rhs: Tensor
    parts: int = 1

    @property
    def groups(self) -> Groups:
        """The result's axes as batch, M and N. With shared weights, every leading axis is in M."""
        rank = self.op.type.rank
        split = 0 if product(self.rhs.shape[:-2]) == 1 else rank - 2
        return [range(split), range(split, rank - 1), [rank - 1]]

    @property
    def sizes(self) -> list[Size]:
        """The number of batches, M and N."""
        return [product(self.op.type.shape[axis] for axis in group) for group in self.groups]

    @property
    def flops(self) -> Size:
        return 2 * self.op.type.count * self.parts * self.lhs.shape[-1]

    def steps(self, tile: RegisterTile) -> Size:
        return tile.encoding.steps(self.rhs.shape[-2])

    def packed_bytes(self, tile: RegisterTile) -> Size:
        """Returns the size of one batch of `rhs`, once it is packed into panels."""
        panels = ceil_div(self.sizes[-1], tile.columns // self.parts)
        return tile.encoding.step_bytes(self.rhs.dtype) * panels * self.steps(tile) * tile.columns


def matmul_schedules(
    problem: MatmulProblem, machine: Machine
) -> Iterator[GemmSchedule | GemvSchedule]:
    _, rows, columns = problem.sizes
    for tile in problem.micro.tiles(estimated(columns), problem.parts):
        if rows == 1:
            yield from _gemv_schedules(problem, machine, tile)
            continue
        tall = _tall_block(problem, machine, tile)
        usual = for_few_rows(_schedule(problem, machine, tile, tall, is_short=False), machine, tile)
        if block := _short_block(problem, machine, tile):
            short = _schedule(problem, machine, tile, block, is_short=True)
            is_deep = estimated(problem.lhs.shape[-1]) > machine.most_short_k
            if is_deep and isinstance(problem.micro, Fma) and not short.fuses_prologue:
                yield replace(usual, keeps_blocks=True)
            yield from with_variations(short)
        if _packs_in_scratch(problem, tile, tall):
            yield from with_variations(replace(usual, packs_in_scratch=True))
        yield from with_variations(usual)
        yield _schedule(problem, machine, tile, ceil_div(tall, 2), is_short=False)


def _packs_in_scratch(problem: MatmulProblem, tile: RegisterTile, block: int) -> bool:
    """Returns whether one block of rows is all that reads the weights, so that storing them packed
    would be a wasted trip through memory.
    """
    rhs, k_size = problem.rhs, problem.rhs.shape[-2]
    is_plain = (rhs.dtype, tile.dtype, problem.parts) == (F32, F32, 1) and array_of(rhs) is None
    layout = locate(rhs)[1]
    strides = layout.stride(-2), layout.stride(-1)
    fits = k_size in range(MOST_SCRATCH // 2 // (F32.bytes * tile.columns) + 1)
    return (
        is_plain
        and fits
        and 1 in strides
        and None not in strides
        and estimated(problem.sizes[1]) <= block
    )


def _gemv_schedules(
    problem: MatmulProblem, machine: Machine, tile: RegisterTile
) -> Iterator[GemvSchedule]:
    # Few weights may well stay in the cache, where a prefetch costs as much as the load.
    weight_bytes = estimated(product(problem.rhs.shape[:-2]) * problem.packed_bytes(tile))
    prefetches = machine.prefetches_streams and weight_bytes > machine.l2_bytes // 4
    best = GemvSchedule(tile.shape, machine.memory_streams, prefetches, problem.sizes[0] == 1)
    yield best
    yield replace(best, streams=best.streams // 2)
    yield replace(best, prefetches_weights=not prefetches)
    yield replace(best, rematerializes_row=False)


def _schedule(
    problem: MatmulProblem, machine: Machine, tile: RegisterTile, block: int, *, is_short: bool
) -> GemmSchedule:
    op, rows, steps = problem.op, problem.sizes[1], problem.steps(tile)
    block = int(min(block, problem.micro.most_rows(estimated(steps))))
    # Prefetching too fast costs less than too slowly, so allow for fewer rows than the example's.
    usual = min(block, estimated(rows))
    usual = usual if isinstance(rows, int) else ceil_div(usual, 2)
    # Workers that shared a block would each compute its prologue.
    may_stage = isinstance(problem.micro, Fma) and problem.lhs.shape[:-1] == op.type.shape[:-1]
    return gemm_schedule(
        machine,
        tile,
        [block],
        [(steps, 1)],
        problem.flops,
        tile.count(usual),
        keeps_blocks=is_short,
        fuses_prologue=is_short and may_stage and prologue_pays(op, problem.lhs, 1, problem.groups),
        prefetches_rows=is_short,
        prefetches_result=leaves_cache(machine, op),
    )


def _tall_block(problem: MatmulProblem, machine: Machine, tile: RegisterTile) -> int:
    """Returns a block whose rows fill at most half of the cache and their accumulators the rest."""
    rows, room = problem.sizes[1], machine.l2_bytes // 2 // F32.bytes
    # Past some K, passing over the weights again costs more than rows that leave the cache.
    fitting = max(room // estimated(problem.steps(tile)), _MOST_BLOCK_ROWS // 2)
    limit = min(_MOST_BLOCK_ROWS, fitting, room // tile.columns)
    count = at_least_if_dynamic(rows, _LEAST_DYNAMIC_ROWS)
    blocks = ceil_div(count, limit)
    for even in range(blocks, blocks + blocks // 2 + 1) if isinstance(rows, int) else ():
        if count % even == 0:
            return count // even
    return round_up(ceil_div(count, blocks) if blocks > 1 else limit, tile.rows)


def _short_block(problem: MatmulProblem, machine: Machine, tile: RegisterTile) -> int | None:
    """Returns a short block, if there are many rows and the weights stay in the caches."""
    rows, steps, weight_bytes = problem.sizes[1], problem.steps(tile), problem.packed_bytes(tile)
    if not (
        isinstance(weight_bytes, int)
        and isinstance(steps, int)
        and estimated(rows) >= _LEAST_SHORT_BLOCKS * _SHORT_ROWS
        and weight_bytes <= _MOST_SHORT_WEIGHTS * machine.l2_bytes
        and F32.bytes * steps * _SHORT_ROWS <= machine.l2_bytes // 2
    ):
        return None
    even = largest_divisor(rows, _SHORT_ROWS * 5 // 4, _SHORT_ROWS * 2 // 3)
    return even if even and -even % tile.rows <= even // 12 else round_up(_SHORT_ROWS, tile.rows)
