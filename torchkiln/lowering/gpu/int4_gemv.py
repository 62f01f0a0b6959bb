"""A few rows times int4 weights, in one kernel with the rounding before it and its epilogue.

A team of threads streams a few columns. Each thread takes a block of 32 weights in one load.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from torchkiln.common.dtypes import F32, I32
from torchkiln.common.gpus import WARP
from torchkiln.dialect import BlockMatmul
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.lowering.gpu.gemv import MOST_ROWS
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.operands import in_whole_chunks
from torchkiln.lowering.gpu.rematerialization import rematerialize, repeatable_maps
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import THREADS, thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, load_aligned, split
from torchkiln.lowering.kernels.control import fold, if_below
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import integer

LOW_HALVES = 0x0F0F0F0F
_WORDS = WIDEST // I32.bytes  # In a block of weights.
_LEAST_TEAM, _MOST_SUMS = 8, 8  # A member finishes each row of each column.


@dataclass(frozen=True)
class Int4Schedule:
    team: int  # Threads that share their columns.
    columns: int
    rematerializes_row: bool


def match(op: BlockMatmul, launch: GpuLaunch) -> "Int4Gemv | None":
    rows = product(op.type.shape[:-1])
    return Int4Gemv(op, launch, cast(int, rows)) if rows in range(1, MOST_ROWS + 1) else None


@dataclass
class Int4Gemv(Family[Int4Schedule]):
    NAME = "int4_gemv"

    op: BlockMatmul
    launch: GpuLaunch
    rows: int

    def schedules(self) -> Iterator[Int4Schedule]:
        op, gpu = self.op, self.launch.gpu
        blocks, outputs = cast(int, op.rhs_scales.shape[1]), cast(int, op.type.shape[-1])
        teams = sorted((WARP, 16, _LEAST_TEAM), key=lambda x: ceil_div(blocks, x) * x)
        widths = [x for x in (4, 2, 1) if x * self.rows * op.parts <= _MOST_SUMS]
        flags = (True, False) if repeatable_maps(self.launch, op.lhs) else (False,)
        for team in teams:
            # As many columns as leave a block for each multiprocessor.
            ranked = sorted(
                widths, key=lambda x: x > 1 and outputs * team < x * THREADS * gpu.multiprocessors
            )
            yield from (Int4Schedule(team, *rest) for rest in itertools.product(ranked, flags))

    def emit(self, schedule: Int4Schedule) -> Plan:
        op, launch, rows, parts = self.op, self.launch, self.rows, self.op.parts
        if schedule.rematerializes_row:
            rematerialize(launch, op.lhs)
        groups = [range(op.type.rank - 1), [-1]]
        lefts = in_whole_chunks(op.lhs, WIDEST), op.lhs_scales, op.lhs_sums
        left, left_scales, left_sums = (launch.input(x).grouped(groups) for x in lefts)
        right, right_scales = launch.input_of_words(op.rhs), launch.input(op.rhs_scales)
        sink, team = (
            Sink.of(op, launch, groups, [1]),
            Team(schedule.team, 1, THREADS, launch.gpu.subgroup),
        )
        outputs, blocks = cast(int, op.type.shape[-1]), cast(int, op.rhs_scales.shape[1])

        def dot(inputs: Sequence[list[Scalar]], words: Sequence[Scalar], total: Scalar) -> Scalar:
            for (shift, *own), word in itertools.product(inputs, range(_WORDS)):
                total = launch.vectors.dot_of_bytes(
                    own[word], (words[word] >> shift) & LOW_HALVES, total
                )
            return total

        def body(kernel: Kernel) -> None:
            thread = thread_number()
            first, member = (
                (kernel.place[0] * team.count + team.number(thread)) * schedule.columns,
                team.member(thread),
            )
            # Past the edge a thread repeats the last column, since all must reach the barriers.
            columns = [
                minimum(first + i, outputs - 1) + part * outputs
                for i in range(schedule.columns)
                for part in range(parts)
            ]

            def half(row: int, block: Index, which: Index) -> list[Scalar]:
                at = kernel[left].at.offset([row, block * op.BLOCK + which * WIDEST])
                return [
                    integer(which * 4, I32),
                    *launch.vectors.load_bytes(kernel[left].memory, at),
                ]

            def turn(block: Index, sums: list[Scalar]) -> list[Scalar]:
                starts = (kernel[right].at.offset([column, block * _WORDS]) for column in columns)
                words = [
                    split(load_aligned(kernel[right].memory, x, _WORDS), _WORDS) for x in starts
                ]
                scales = [kernel[right_scales].element([x, block]).to(F32) for x in columns]
                news: list[Scalar] = []
                for row in range(rows):
                    # Every other four threads start with the second half, to use the other banks.
                    halves = [half(row, block, (block // 4 + i) % 2) for i in (0, 1)]
                    start, step = (
                        kernel[x].element([row, block]) for x in (left_sums, left_scales)
                    )
                    for own, scale in zip(words, scales):
                        news.append(
                            dot(halves, own, start)
                            .to(F32)
                            .apply("fma", step * scale, sums[len(news)])
                        )
                return launch.vectors.evaluate(news)

            zeros = [number(0, F32)] * (rows * len(columns))
            sums = team.combined(
                kernel, thread, "sum", fold(SCALARS, (member, blocks, team.size), zeros, turn)
            )
            own = sums[:parts]
            for place in range(1, rows * schedule.columns):
                is_own = integer(member).equals(place)
                own = [select(is_own, new, old) for new, old in zip(sums[place * parts :], own)]
            for _ in if_below(row := member // schedule.columns, rows):
                for _ in if_below(column := first + member % schedule.columns, outputs):
                    sink.store(kernel, [row, column], SCALARS.evaluate(own))

        grid = [ceil_div(outputs, team.count * schedule.columns)]
        return Plan("matvec_int4", launch, grid, body, 2 * op.type.count * parts * op.lhs.shape[-1])
