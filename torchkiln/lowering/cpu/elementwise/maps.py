"""The kernel for `kiln.map`: elementwise work, gathers, reductions, norms and softmax.

Vectors lie along the last axis. Each round of reductions is one sweep over a row, which stays in
cache for the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchkiln.analysis.layout import Layout
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32, F64
from torchkiln.dialect import Map
from torchkiln.dialect.scalar import (
    CHEAP,
    INDEX,
    READ,
    REDUCE,
    Scalar,
    combine,
    cost_of,
    identity_of,
    is_reduction,
    number,
    select,
    substitute,
    walk,
)
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product, round_up
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Formulas, Point, Results
from torchkiln.lowering.kernels.kernel import Kernel, Operand, Run
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.rounds import reduction_rounds
from torchkiln.lowering.kernels.vectors import Mask

_LONGEST_F32_SUM = 2048  # Terms in one lane's running sum. Longer ones accumulate in f64.
_CHAINS = 4  # Independent accumulators, to hide the latency of an add.

# Given points, each with the accumulators that it belongs to as its totals, gives their new values.
_Visit = Callable[[Sequence[Point]], list[Scalar]]
# What to prefetch, and by how many rows and columns ahead.
_Fetches = Sequence[tuple[Operand, int, int]]


@dataclass(frozen=True)
class MapSchedule:
    chains: int  # Vectors that are computed in step, each with accumulators of its own.
    block_rows: int
    block_columns: int | None  # None keeps each row in one task.
    prefetches_next_row: bool  # Otherwise a reduction prefetches further along its own row.
    stashes_exp: bool  # A softmax keeps its exponentials in the result, to compute them once.


def match(op: Map, launch: CpuLaunch) -> "MapKernel":
    if 0 in op.shape:
        raise NoMatch("it reduces over an empty axis")
    op = with_decays(op)
    formulas = Formulas(launch, op.body, op.shape)
    return MapKernel(op, launch, formulas, [launch.output(result) for result in op.results])


def with_decays(op: Map) -> Map:
    return op.but(body=substitute(op.body, _as_decay))


def _as_decay(node: Scalar) -> Scalar | None:
    """Uses a cheaper `exp` in a softmax, whose exponent is never positive."""
    gap = node.operands[0] if (node.op, node.dtype) == ("math.exp", F32) else None
    if gap is None or gap.op != "arith.subf":
        return None
    value, peak = gap.operands
    return gap.apply("decay") if is_reduction(peak, "max", value) else None


class MapKernel(Family[MapSchedule]):
    """Computes a map as `[rows, extent, columns]`.

    The extent is reduced, and the columns may be.
    """

    NAME = "map"

    def __init__(
        self, op: Map, launch: CpuLaunch, formulas: Formulas, outputs: list[Operand]
    ) -> None:
        self.op, self.launch, self.formulas = op, launch, formulas
        axes = [axis for axis, size in enumerate(op.shape) if size != 1]
        stores = [output.layout.broadcast(op.shape) for output in outputs]
        vector = _longest_tail(axes, op.axes, [*formulas.layouts, *stores])
        others = [axis for axis in axes if axis not in vector]
        formulas.groups = [
            [a for a in others if (a in op.axes) == reduced] for reduced in (False, True)
        ] + [vector]
        self.rows, self.extent, self.columns = (
            product(op.shape[a] for a in group) for group in formulas.groups
        )
        self.reduces_columns = bool(vector) and vector[0] in op.axes
        self.results = Results(op, formulas, outputs)
        self.outputs = self.results.outputs
        self.lanes = launch.machine.lanes
        self.rounds = reduction_rounds(op.body)

    def schedules(self) -> Iterator[MapSchedule]:
        op, columns = self.op, self.columns
        is_wide = isinstance(columns, int) and columns % (_CHAINS * self.lanes) == 0
        is_long = self.reduces_columns and estimated(columns) >= 2 * _CHAINS * self.lanes
        is_heavy = not self.rounds and cost_of(op.body) > CHEAP and self.formulas.are_contiguous
        gains = (self.rounds and (is_wide or is_long)) or (is_heavy and is_wide)
        # Where lanes have results of their own, only a single chain can mask a row's tail.
        legal = (_CHAINS, 2, 1) if is_wide or self.reduces_columns else (1,)
        for best in map(self._schedule, legal if gains else reversed(legal)):
            yield best
            yield replace(best, block_rows=4 * best.block_rows, block_columns=None)
            if self.reduces_columns:
                yield replace(best, prefetches_next_row=not best.prefetches_next_row)
                yield replace(best, stashes_exp=False)
            else:
                yield replace(best, block_columns=2 * best.chains * self.lanes)

    def _schedule(self, chains: int) -> MapSchedule:
        machine, row_work = self.launch.machine, estimated(self.extent * self.columns)
        work = estimated(self.rows) * row_work
        share, step = (
            max(machine.least_task_elements, work // machine.most_tasks),
            chains * self.lanes,
        )
        splits = not self.reduces_columns and row_work > share
        columns = round_up(ceil_div(share, estimated(self.extent)), step)
        # A longer row would be pushed out of the cache by the next.
        is_short = F32.bytes * row_work <= machine.l2_bytes // 8
        return MapSchedule(
            chains,
            block_rows=max(1, share // row_work),
            block_columns=columns if splits else None,
            prefetches_next_row=self.reduces_columns and is_short,
            stashes_exp=self._reused_exp() is not None,
        )

    def _reused_exp(self) -> Scalar | None:
        """Returns an exponential that is both summed and stored, if the result can hold it."""
        if not (self.reduces_columns and self.rounds):
            return None
        op, term = self.op, self.rounds[-1][0].operands[0]
        is_exp = term.op in ("math.exp", "math.decay")
        is_reused = is_exp and term in walk(op.body[:1], lambda x: x.op == REDUCE)
        fits = (
            op.types[0] == TensorType(op.shape, term.dtype)
            and self.outputs[0].layout.stride(-1) == 1
        )
        return term if is_reused and fits else None

    def _adopt(self, schedule: MapSchedule) -> None:
        self.schedule, self.chains = schedule, schedule.chains
        self.stash = self._reused_exp() if schedule.stashes_exp else None

    def emit(self, schedule: MapSchedule) -> Plan:
        self._adopt(schedule)
        height, width = schedule.block_rows, schedule.block_columns

        def body(kernel: Kernel) -> None:
            first_row, columns = kernel.place[0] * height, kernel.size(self.columns)
            start = kernel.place[1] * width if width else 0
            stop = minimum(start + width, columns) if width else columns
            end = minimum(first_row + height, kernel.size(self.rows))
            self._compute(kernel, (first_row, end), (start, stop))

        grid = [ceil_div(self.rows, height), ceil_div(self.columns, width) if width else 1]
        return Plan(self.op.label, self.launch, grid, body)

    def emit_inline(self, schedule: MapSchedule, kernel: Kernel) -> None:
        """Computes the whole map inside another op's kernel."""
        self._adopt(schedule)
        self._compute(kernel, (0, kernel.size(self.rows)), (0, kernel.size(self.columns)))

    def _compute(self, kernel: Kernel, rows: Run, columns: Run) -> None:
        for row in loop(*rows):
            if self.reduces_columns:
                self._along_columns(kernel, row)
            else:
                self._across_columns(kernel, row, *columns)

    def _across_columns(self, kernel: Kernel, row: Index, start: Index, stop: Index) -> None:
        """Computes a row whose columns are not reduced, so each lane has results of its own."""
        step, columns = self.chains * self.lanes, kernel.size(self.columns)
        ragged = not isinstance(columns, int) or columns % step
        whole = start + (stop - start) // step * step if ragged else stop

        def strip(column: Index, mask: Mask) -> None:
            places = [column + i * self.lanes for i in range(self.chains)]
            known: list[dict[Scalar, Scalar]] = [{} for _ in places]

            def points(level: Index, sums: Sequence[Scalar] = ()) -> list[Point]:
                return [
                    Point([row, level, at], mask, own, known=accs)
                    for at, own, accs in zip(places, _split(sums, self.chains), known)
                ]

            def sweep(starts: list[Scalar], visit: _Visit) -> list[Scalar]:
                def turn(level: Index, sums: list[Scalar]) -> list[Scalar]:
                    for stream in self.formulas.streams() if self.extent != 1 else ():
                        for at in range(0, step, CACHE_LINE // stream.dtype.bytes):
                            kernel[stream].prefetch([row, level, column + (step + at)])
                    return visit(points(level, sums))

                return fold(kernel.vectors, (0, kernel.size(self.extent), 1), starts, turn)

            for nodes in self.rounds:
                visit = self._accumulating(kernel, nodes, masks=False)
                sums = sweep(self._identities(nodes) * self.chains, visit)
                for accs, chain in zip(known, _split(sums, self.chains)):
                    narrowed = [total.to(node.dtype) for total, node in zip(chain, nodes)]
                    accs.update(zip(nodes, kernel.vectors.evaluate(narrowed)))
            self._store(kernel, whole=False)(points(0))
            if any(type.shape == self.op.shape for type in self.op.types):
                sweep([], self._store(kernel, whole=True))

        for column in loop(start, whole, step):
            strip(column, None)
        for column in loop(whole, stop, step) if ragged else ():
            strip(column, kernel.vectors.mask(stop - column))

    def _along_columns(self, kernel: Kernel, row: Index) -> None:
        """Computes a row whose columns are reduced. The lanes are combined after each sweep."""
        vectors, columns = kernel.vectors, kernel.size(self.columns)
        known: dict[Scalar, Scalar] = {}

        def sweep(
            starts: list[Scalar], visit: _Visit, chains: int, fetches: _Fetches = ()
        ) -> list[list[Scalar]]:
            step, each = chains * self.lanes, len(starts)
            whole = columns // step * step

            def turn(level: Index, flat: list[Scalar]) -> list[Scalar]:
                def full(column: Index, flat: list[Scalar]) -> list[Scalar]:
                    for stream, rows, ahead in fetches:
                        for at in range(0, step, CACHE_LINE // stream.dtype.bytes):
                            kernel[stream].prefetch([row + rows, level, column + at], ahead)
                    return visit(
                        [
                            Point([row, level, column + i * self.lanes], None, sums, known=known)
                            for i, sums in enumerate(_split(flat, chains))
                        ]
                    )

                def tail(column: Index, sums: list[Scalar]) -> Sequence[Scalar]:
                    mask = vectors.tail_mask(column, columns)
                    return visit([Point([row, level, column], mask, sums, known=known)])

                flat = fold(vectors, (0, whole, step), flat, full)
                return fold(vectors, (whole, columns, self.lanes), flat[:each], tail) + flat[each:]

            flat = fold(vectors, (0, kernel.size(self.extent), 1), starts * chains, turn)
            return [flat[i::each] for i in range(each)]

        first_fetches, last_fetches, store_fetches = self._fetches()
        for nodes in self.rounds:
            is_last = nodes is self.rounds[-1]
            visit = self._accumulating(kernel, nodes, masks=True, stashes=is_last)
            fetches = [
                *(first_fetches if nodes is self.rounds[0] else ()),
                *(last_fetches if is_last else ()),
            ]
            sums = sweep(self._identities(nodes), visit, self.chains, fetches)
            for node, (total, *others) in zip(nodes, sums):
                for other in others:
                    total = combine(node.detail, total, other)
                known[node] = vectors.now(vectors.across(node.detail, total).to(node.dtype))
            statistics = _statistics(self.op.body, known)
            known.update(
                zip(
                    statistics,
                    self.formulas.evaluate(kernel, statistics, [row, 0, 0], None, known=known),
                )
            )
        self._store(kernel, whole=False)([Point([row, 0, 0], vectors.mask(1), known=known)])
        sweep([], self._store(kernel, whole=True), self.chains, store_fetches)

    def _fetches(self) -> tuple[_Fetches, _Fetches, _Fetches]:
        """Returns what to prefetch in the first round, in the last and in the sweep that stores."""
        inputs, outputs = (
            self.formulas.streams(),
            [x for x in self.outputs if x.layout.stride(-1) == 1],
        )
        if not self.schedule.prefetches_next_row:
            ahead = self.launch.machine.prefetch_bytes // F32.bytes
            return [(x, 0, ahead) for x in inputs], (), [(x, 0, ahead) for x in outputs]
        next_inputs = [(x, 1, 0) for x in inputs]
        if self.stash is not None:
            return (), next_inputs, [(x, 1, 0) for x in outputs]
        return (), [(x, 0, 0) for x in outputs], next_inputs

    def _identities(self, nodes: Sequence[Scalar]) -> list[Scalar]:
        terms = self.extent * (
            ceil_div(self.columns, self.chains * self.lanes) if self.reduces_columns else 1
        )
        long = not isinstance(terms, int) or terms > _LONGEST_F32_SUM
        dtypes = (F64 if long and (n.detail, n.dtype) == ("sum", F32) else n.dtype for n in nodes)
        return [
            number(identity_of(node.detail, dtype), dtype) for node, dtype in zip(nodes, dtypes)
        ]

    def _accumulating(
        self, kernel: Kernel, nodes: Sequence[Scalar], *, masks: bool, stashes: bool = False
    ) -> _Visit:
        def visit(points: Sequence[Point]) -> list[Scalar]:
            roots, news = [node.operands[0] for node in nodes], []
            for point, terms in zip(points, self.formulas.evaluate_each(kernel, roots, points)):
                if stashes and self.stash is not None:
                    kernel[self.outputs[0]].store(point.position, terms[0], point.mask)
                mask = point.mask if masks else None
                for node, old, term in zip(nodes, point.accs, terms):
                    new = combine(node.detail, old, term.to(old.dtype))
                    news.append(new if mask is None else select(mask, new, old))
            return news

        return visit

    def _store(self, kernel: Kernel, *, whole: bool) -> _Visit:
        def with_stash(point: Point) -> Point:
            if not whole or self.stash is None:
                return point
            stashed = kernel[self.outputs[0]].load(point.position, point.mask)
            return point._replace(known={**point.known, self.stash: stashed})

        def visit(points: Sequence[Point]) -> list[Scalar]:
            self.results.store_each(kernel, [with_stash(x) for x in points], whole=whole)
            return []

        return visit


def _split(values: Sequence[Scalar], count: int) -> list[Sequence[Scalar]]:
    each = len(values) // count
    return [values[i * each : (i + 1) * each] for i in range(count)]


def _longest_tail(axes: list[int], reduced: Sequence[int], layouts: list[Layout]) -> list[int]:
    """Returns the last axes, as many as every operand can step through with one stride."""
    count = 1
    while count < len(axes):
        tail = axes[-count - 1 :]
        same_role = (tail[0] in reduced) == (tail[-1] in reduced)
        if not same_role or any(layout.grouped([tail]).stride(0) is None for layout in layouts):
            break
        count += 1
    return axes[-count:]


def _statistics(body: Sequence[Scalar], known: dict[Scalar, Scalar]) -> list[Scalar]:
    """Returns what follows from the reductions so far alone, to compute once for the row."""
    fixed = set(known)
    for node in walk(body, stop=known.__contains__):
        if node.op not in (READ, INDEX, REDUCE) and all(
            operand in fixed for operand in node.operands
        ):
            fixed.add(node)
    return [
        node
        for node in walk(body, stop=known.__contains__)
        if node in fixed and node.operands and node not in known
    ]
