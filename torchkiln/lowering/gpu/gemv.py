"""GEMV: a matmul of a few rows, which is bound by reading the weights.

A team of threads streams each column's weights once, a vector at a time, for all of the rows.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torchkiln.common.gpus import WARP, Gpu
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, minimum, to_index
from torchkiln.ir.sizes import ceil_div, smaller
from torchkiln.lowering.gpu.gemm import Gemm
from torchkiln.lowering.gpu.gemm_schedule import BlockSchedule
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import dot
from torchkiln.lowering.gpu.operands import below
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import (
    SCALARS,
    WIDEST,
    load_aligned,
    split,
    vector_steps,
)
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.family import estimated
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Buffer
from torchkiln.lowering.kernels.vectors import integer

MOST_ROWS = 4
THREADS = 128
_LEAST_TEAM = 8  # Threads that read one whole cache line.


@dataclass(frozen=True)
class TeamSchedule:
    most_rows: int
    team: int  # Threads that share a column.
    in_flight: int  # Vectors that each loads before it uses the first.
    beyond: BlockSchedule | None  # For calls with more rows.
    rematerializes_row: bool = False


def schedules(
    of: Gemm, operands: tuple[Operand, Operand], gpu: Gpu, beyond: BlockSchedule | None
) -> Iterator[TeamSchedule]:
    vectors = ceil_div(estimated(of.k_size), _lanes(*operands, gpu.most_lanes))
    # Its threads do little but wait for memory, so it takes twice the usual number.
    columns, enough = estimated(of.batches * of.columns), 2 * gpu.busy_threads * gpu.multiprocessors
    best = _LEAST_TEAM
    while best < THREADS and 2 * best <= vectors and (best < WARP or columns * best < enough):
        best *= 2
    usual = max(gpu.vectors_in_flight // of.parts, 1)
    for team, most in itertools.product((best, _LEAST_TEAM, WARP, THREADS), (usual, 2 * usual, 1)):
        yield TeamSchedule(estimated(of.rows), team, min(most, ceil_div(vectors, team)), beyond)


def _lanes(left: Operand, right: Operand, most: int) -> int:
    """Returns the widest vector of weights for which both operands are aligned."""
    steps = [*vector_steps(left.layout), *vector_steps(right.layout)]
    widths = (min(WIDEST // right.dtype.bytes, most) >> halvings for halvings in itertools.count())
    return next(lanes for lanes in widths if all(size % lanes == 0 for size in steps))


def emit(
    of: Gemm, operands: tuple[Operand, Operand], schedule: TeamSchedule, launch: GpuLaunch
) -> Plan:
    (left, right), sink, wide = operands, of.sink(launch), of.mma.total
    lanes = _lanes(left, right, launch.gpu.most_lanes)
    rows, in_flight = schedule.most_rows, schedule.in_flight
    team = Team(schedule.team, 1, THREADS, launch.gpu.subgroup)
    span = team.size * lanes

    def elements(buffer: Buffer, position: list[Index]) -> list[Scalar]:
        vector = load_aligned(buffer.memory, buffer.at.offset(position), lanes)
        return split(launch.vectors.with_lanes(lanes).converted(vector, wide), lanes)

    def body(kernel: Kernel) -> None:
        (batch, block), thread = kernel.place, thread_number()
        count, columns, k_size = map(kernel.size, (of.rows, of.columns, of.k_size))
        own_column = block * team.count + team.number(thread)
        # Past the edge a thread repeats the last row or column, since all must reach the barriers.
        column = minimum(own_column, columns - 1)
        own_rows = [minimum(row, count - 1) for row in range(rows)]

        def turn(start: Index, sums: list[Scalar]) -> list[Scalar]:
            for i in range(in_flight):
                at = start + i * span + team.member(thread) * lanes
                present = below(at, k_size)
                at = to_index(SCALARS.number(select(present, integer(at), 0)))
                inputs = [elements(kernel[left], [batch, row, at]) for row in own_rows]
                weights = [
                    elements(kernel[right], [batch, part * columns + column, at])
                    for part in range(of.parts)
                ]
                sums = SCALARS.evaluate(
                    [
                        select(present, dot(*pair, total), total)
                        for pair, total in zip(itertools.product(inputs, weights), sums)
                    ]
                )
            return sums

        zeros = [number(0, wide)] * (rows * of.parts)
        sums = fold(SCALARS, (0, k_size, in_flight * span), zeros, turn)
        accs = team.combined(kernel, thread, "sum", sums)
        # Member r finishes row r.
        member, own = team.member(thread), accs[: of.parts]
        for row in range(1, rows):
            is_own = integer(member).equals(row)
            own = [select(is_own, new, old) for new, old in zip(accs[row * of.parts :], own)]
        for _ in if_below(own_column, columns):
            for _ in if_below(member, count):
                sink.store(kernel, [batch, member, column], SCALARS.evaluate(own))

    grid = [of.batches * smaller(of.rows, 1), ceil_div(of.columns, team.count)]
    return Plan("matvec", launch, grid, body, of.flops)
