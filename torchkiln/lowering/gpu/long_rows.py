"""A map that reduces a few very long rows, with each row split among blocks.

Each round of its reductions is a kernel that stores a partial result for each block. The blocks of
later kernels combine those for themselves, and the last kernel stores the map's results.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torchkiln.common.dtypes import F32
from torchkiln.common.gpus import MOST_BUFFERS
from torchkiln.dialect import Map
from torchkiln.dialect.scalar import Scalar, combine, tensors_in
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.gpu import maps
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.reductions import Reduction, ReductionSchedule, identities
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, join, split
from torchkiln.lowering.kernels.control import fold, if_below, loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan, PlanResult
from torchkiln.lowering.kernels.rounds import reduction_rounds

_LEAST_EXTENT = 1 << 13
_BLOCKS_EACH = (2, 1, 4, 8)  # For each multiprocessor.


@dataclass(frozen=True)
class SplitSchedule:
    block: ReductionSchedule
    splits: int  # Of each row.


def match(op: Map, launch: GpuLaunch) -> "LongRows | None":
    extent = estimated(product(op.shape[axis] for axis in op.axes))
    if op.copied or extent < _LEAST_EXTENT or 0 in op.shape:
        return None
    partials = sum(map(len, reduction_rounds(op.body)))
    fits = 0 < partials <= MOST_BUFFERS - len(tensors_in(op.body)) - len(op.types)
    whole = maps.match(op, launch) if fits else None
    return LongRows(whole) if isinstance(whole, Reduction) else None


@dataclass
class LongRows(Family[SplitSchedule]):
    NAME = "long_rows"

    whole: Reduction

    def _blocks(self, block: ReductionSchedule) -> int:
        each = block.threads // block.team * self.whole.rows_in_vector
        return ceil_div(estimated(self.whole.rows), each)

    def schedules(self) -> Iterator[SplitSchedule]:
        block = replace(next(self.whole.schedules()), held_turns=0)
        most = ceil_div(self.whole.vectors_in_extent, block.team)
        for each in _BLOCKS_EACH:
            wanted = each * self.whole.launch.gpu.multiprocessors // self._blocks(block)
            if (splits := min(wanted, most)) > 1:
                yield SplitSchedule(block, splits)

    def cycles(self, schedule: SplitSchedule) -> float:
        whole, gpu = self.whole, self.whole.launch.gpu
        busy = min(self._blocks(schedule.block) * schedule.splits, gpu.multiprocessors)
        sweep = estimated(whole.rows * whole.extent) * F32.bytes / gpu.cache_bytes_per_cycle / busy
        return whole.sweeps * sweep + len(whole.rounds) * gpu.launch_cycles

    def emit(self, schedule: SplitSchedule) -> Plan:
        whole, saved = self.whole, dict[Scalar, PlanResult]()

        def stage(launch: GpuLaunch, nodes: list[Scalar]) -> Plan:
            formulas = maps.grouped_formulas(whole.op, launch)[0] if nodes else whole.formulas
            own = _Stage(
                whole.op, launch, formulas, whole.results, whole.width, whole.along_reduction
            )
            launch.note((len(saved), whole.width))
            own.splits, own.earlier = (
                schedule.splits,
                {x: launch.input(y) for x, y in saved.items()},
            )
            for node, start in zip(nodes, identities(nodes)):
                type = TensorType((schedule.splits, whole.rows), start.dtype)
                own.current[node] = launch.temporary(type)
            return own.planned(schedule.block, schedule.splits)

        for nodes in whole.rounds:
            plan = stage(whole.launch.another(), list(nodes))
            saved |= {node: PlanResult(plan, i) for i, node in enumerate(nodes)}
        return stage(whole.launch, [])


@dataclass
class _Stage(Reduction):
    """One of the kernels. Partial results are `[split, row]`."""

    splits: int = 1
    earlier: dict[Scalar, Operand] = field(default_factory=dict)
    current: dict[Scalar, Operand] = field(default_factory=dict)  # The last kernel has none.

    def _combined(self, kernel: Kernel, node: Scalar, row: Index) -> Scalar:
        partials, (rows, _) = kernel[self.earlier[node]], self._extents(kernel.vectors.lanes)

        def add(at: Index, sums: list[Scalar]) -> list[Scalar]:
            terms = (partials.element([at, row + i]) for i in range(rows))
            return list(map(partial(combine, node.detail), sums, terms))

        turns = self.team.member(thread_number()), self.splits, self.team.size
        sums = fold(SCALARS, turns, identities([node] * rows), add)
        total = join(self.team.combined(kernel, thread_number(), node.detail, sums))
        return kernel.vectors.now(total.to(node.dtype))

    def _row(self, kernel: Kernel, own_row: Index, last_row: Index) -> None:
        row, (rows, lanes) = minimum(own_row, last_row), self._extents(kernel.vectors.lanes)
        member, place, span = (
            self.team.member(thread_number()),
            kernel.place[1],
            self.team.size * lanes,
        )
        levels = place * span + member * lanes, kernel.size(self.extent), self.splits * span
        known, nodes = {x: self._combined(kernel, x, row) for x in self.earlier}, list(self.current)
        if nodes:
            add = partial(self._add, kernel, nodes, known, row)
            sums = fold(kernel.vectors, levels, identities(nodes), add)
            totals = [self._total(kernel, node.detail, own) for node, own in zip(nodes, sums)]
        for _ in if_below(own_row, kernel.size(self.rows)):
            if nodes:
                for _ in if_below(member, 1):
                    for partials, total in zip(
                        map(kernel.__getitem__, self.current.values()), totals
                    ):
                        for i, value in enumerate(split(total, rows)):
                            partials.memory.store_element(
                                partials.at.offset([place, row + i]), value
                            )
                continue
            for _ in if_below(place + member, 1):
                self.results.store(kernel, self._position(row, 0), None, known, whole=False)
            for level in loop(*levels):
                self.results.store(kernel, self._position(row, level), None, known, whole=True)
