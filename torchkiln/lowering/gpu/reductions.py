"""The kernel for a map that reduces, seen as `[rows, extent]`. A team of threads shares each row.

They hold what they read in registers from one reduction to the next, so a norm reads its input
once. Only what a row has beyond their registers is read again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

from torchkiln.common.dtypes import F32
from torchkiln.common.gpus import WARP
from torchkiln.dialect import Map
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import READ, Scalar, combine, identity_of, number, tensors_in, walk
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.operands import below
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, Width, join, split
from torchkiln.lowering.gpu.widths import at_width
from torchkiln.lowering.kernels.control import changed_if, fold, if_below, loop, when
from torchkiln.lowering.kernels.family import Family, at_least_if_dynamic, estimated
from torchkiln.lowering.kernels.formulas import Formulas, Results
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.rounds import reduction_rounds
from torchkiln.lowering.kernels.vectors import ALWAYS, Vectors

_Known = dict[Scalar, Scalar]

_LEAST_THREADS = 128
_LINE = 8  # Threads whose vectors fill a cache line.
_MOST_HELD_ELEMENTS = 64  # In one thread's registers.
_MOST_HELD_TURNS = 16  # Each has its own copy of the formulas.
_LEAST_DYNAMIC_EXTENT = 512  # The example may be far smaller than real inputs.


@dataclass(frozen=True)
class _Held:
    level: Index
    is_present: Scalar
    reads: _Known


def _varies_along(tensor: Tensor, op: Map) -> bool:
    shape = (1,) * (len(op.shape) - tensor.rank) + tensor.shape
    return any(shape[axis] != 1 for axis in op.axes)


def identities(nodes: Sequence[Scalar]) -> list[Scalar]:
    return [number(identity_of(x.detail, x.dtype), accumulator_dtype(x.dtype)) for x in nodes]


def _changed_by_lane(
    vectors: Vectors, condition: Scalar, values: list[Scalar], change: Callable[[], list[Scalar]]
) -> list[Scalar]:
    """Does `changed_if` on single elements.

    A branch may fold into a choice between vectors, which Metal's SPIR-V does not have.
    """
    lanes = vectors.lanes

    def elements(formulas: list[Scalar]) -> list[Scalar]:
        return [x for value in vectors.evaluate(formulas) for x in split(value, lanes)]

    found = changed_if(SCALARS, condition, elements(values), lambda: elements(change()))
    return [join(found[start : start + lanes]) for start in range(0, len(found), lanes)]


@dataclass(frozen=True)
class ReductionSchedule:
    team: int  # Threads that share a row.
    threads: int  # In a workgroup.
    held_turns: int  # Vectors of each operand that a thread keeps in registers.


@dataclass
class Reduction(Family[ReductionSchedule]):
    NAME = "reduction"

    op: Map
    launch: GpuLaunch
    formulas: Formulas
    results: Results
    width: Width
    along_reduction: bool  # Whether vectors lie along the depth, and not across rows.

    def __post_init__(self) -> None:
        op = self.op
        self.rounds = reduction_rounds(op.body)
        self.rows, self.extent = product(op.reduced_shape), product(op.shape[x] for x in op.axes)
        terms = [node.operands[0] for nodes in self.rounds for node in nodes]
        # What is the same all along a row needs no holding.
        tensors = [x for x in tensors_in(terms, READ) if _varies_along(x, op)]
        self.reads = [node for node in walk(op.body) if node.op == READ and node.detail in tensors]
        # Across rows, each lane also has sums of its own.
        elements = _MOST_HELD_ELEMENTS // (1 if self.along_reduction else 2)
        self.most_held = min(
            elements // (self.width.lanes * max(len(tensors), 1)), _MOST_HELD_TURNS
        )
        self.rows_in_vector, extent_in_vector = self._extents(self.width.lanes)
        extent = at_least_if_dynamic(self.extent, _LEAST_DYNAMIC_EXTENT)
        self.vectors_in_extent = ceil_div(extent, extent_in_vector)

    def _extents(self, lanes: int) -> tuple[int, int]:
        """Returns how far a vector reaches across rows, and along the reduction."""
        return (1, lanes) if self.along_reduction else (lanes, 1)

    def _position(self, row: Index, level: Index) -> list[Index]:
        return [row, level] if self.along_reduction else [level, row]

    def schedules(self) -> Iterator[ReductionSchedule]:
        gpu, vectors = self.launch.gpu, self.vectors_in_extent
        rows = ceil_div(estimated(self.rows), self.rows_in_vector)
        side_by_side = 1 if self.along_reduction else min(_LINE, 1 << rows.bit_length() - 1)
        each = max(min(gpu.vectors_in_flight, self.most_held), 1)
        size = 1
        while size * side_by_side < gpu.most_threads and size < vectors:
            leaves_idle = (
                rows * size < gpu.busy_threads * gpu.multiprocessors and 2 * size <= vectors
            )
            splits_lines = self.along_reduction and size < _LINE
            if not (leaves_idle or splits_lines or size * each < vectors):
                break
            size *= 2
        for team in (
            size,
            *(x for x in (1, _LINE, WARP, 4 * WARP) if x * side_by_side <= gpu.most_threads),
        ):
            threads = max(team * side_by_side, _LEAST_THREADS)
            for held in (min(ceil_div(vectors, team), self.most_held), 0):
                yield ReductionSchedule(team, threads, held)

    @property
    def sweeps(self) -> int:
        """How often a row is read: for each round, and again to store a result as long as it."""
        return len(self.rounds) + any(type.shape == self.op.shape for type in self.op.types)

    def cycles(self, schedule: ReductionSchedule) -> float:
        gpu, each = self.launch.gpu, schedule.threads // schedule.team * self.rows_in_vector
        rows, extent = estimated(self.rows), estimated(self.extent)
        waves = ceil_div(ceil_div(rows, each), gpu.multiprocessors)
        held = schedule.held_turns * schedule.team * self._extents(self.width.lanes)[1]
        loads = extent + (self.sweeps - 1) * max(extent - held, 0)
        return waves * min(rows, each) * loads * F32.bytes / gpu.cache_bytes_per_cycle

    def _adopt(self, schedule: ReductionSchedule) -> int:
        """Forms the teams. Returns how many rows a block takes."""
        step = 1 if self.along_reduction else schedule.threads // schedule.team
        self.team = Team(schedule.team, step, schedule.threads, self.launch.gpu.subgroup)
        self.held_turns = schedule.held_turns
        return self.team.count * self.rows_in_vector

    def planned(self, schedule: ReductionSchedule, *more_axes: int) -> Plan:
        self.launch.threads, each = schedule.threads, self._adopt(schedule)

        def body(kernel: Kernel) -> None:
            lanes, _ = self._extents(kernel.vectors.lanes)
            own = kernel.place[0] * each + self.team.number(thread_number()) * lanes
            for further in loop(0, each, self.team.count * lanes):
                self._row(kernel, own + further, kernel.size(self.rows) - lanes)

        grid = [ceil_div(self.rows, each), *more_axes]
        return Plan(
            self.op.label, self.launch, grid, partial(at_width, width=self.width, body=body)
        )

    def emit(self, schedule: ReductionSchedule) -> Plan:
        return self.planned(schedule)

    def emit_inline(self, kernel: Kernel) -> None:
        """Builds the whole of a static map, for one block of another kernel."""
        threads, rows, extent = self.launch.threads, cast(int, self.rows), cast(int, self.extent)
        team = min(threads, 1 << (extent - 1).bit_length())
        held = min(ceil_div(extent, team), self.most_held)
        for first in loop(0, rows, self._adopt(ReductionSchedule(team, threads, held))):
            self._row(kernel, first + self.team.number(thread_number()), rows - 1)

    def _row(self, kernel: Kernel, own_row: Index, last_row: Index) -> None:
        # A thread past the last row repeats it, since every thread must reach each barrier.
        row, vectors, extent = minimum(own_row, last_row), kernel.vectors, kernel.size(self.extent)
        member, (_, lanes) = self.team.member(thread_number()), self._extents(vectors.lanes)
        span = self.team.size * lanes
        held_extent = self.held_turns * span
        held = [
            self._hold(kernel, row, start, span, member * lanes)
            for start in range(0, held_extent, span)
        ]
        is_all_held = isinstance(extent, int) and extent <= held_extent
        rest = (0, 0, 1) if is_all_held else (held_extent + member * lanes, extent, span)

        known: _Known = {}
        for nodes in self.rounds:
            sums = identities(nodes)
            for turn in held:
                add = partial(self._add, kernel, nodes, known | turn.reads, row, turn.level, sums)
                sums = _changed_by_lane(vectors, turn.is_present, sums, add)
            sums = fold(vectors, rest, sums, partial(self._add, kernel, nodes, known, row))
            for node, own in zip(nodes, sums):
                known[node] = vectors.now(self._total(kernel, node.detail, own).to(node.dtype))

        def store(level: Index, reads: _Known, *, whole: bool = True) -> None:
            self.results.store(kernel, self._position(row, level), None, known | reads, whole=whole)

        for _ in if_below(own_row, kernel.size(self.rows)):
            for _ in if_below(member, 1):
                store(0, {}, whole=False)
            for turn in held:
                with when(vectors.number(turn.is_present)):
                    store(turn.level, turn.reads)
            for level in loop(*rest):
                store(level, {})

    def _hold(self, kernel: Kernel, row: Index, start: int, span: int, own: Index) -> _Held:
        is_whole = isinstance(self.extent, int) and start + span <= self.extent
        is_present = ALWAYS if is_whole else below(start + own, kernel.size(self.extent))
        position = self._position(row, start + own)
        values = changed_if(
            kernel.vectors,
            is_present,
            [number(0, node.dtype) for node in self.reads],
            lambda: self.formulas.evaluate(kernel, self.reads, position, None),
        )
        return _Held(start + own, is_present, dict(zip(self.reads, values)))

    def _add(
        self,
        kernel: Kernel,
        nodes: Sequence[Scalar],
        known: _Known,
        row: Index,
        level: Index,
        sums: list[Scalar],
    ) -> list[Scalar]:
        operands, position = [node.operands[0] for node in nodes], self._position(row, level)
        terms = self.formulas.evaluate(kernel, operands, position, None, known=known)
        return [
            combine(x.detail, old, term.to(old.dtype)) for x, old, term in zip(nodes, sums, terms)
        ]

    def _total(self, kernel: Kernel, kind: str, own: Scalar) -> Scalar:
        elements = split(own, kernel.vectors.lanes)
        if self.along_reduction:
            elements = [SCALARS.now(reduce(partial(combine, kind), elements))]
        return join(self.team.combined(kernel, thread_number(), kind, elements))
