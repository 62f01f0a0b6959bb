"""A `kiln.map`, in vectors of 16 bytes.

With reductions it is seen as `[rows, reduced depth]`, and a team of threads shares each row. They
hold what they read in registers from one reduction to the next, so a norm reads its input once.
"""

from collections.abc import Sequence
from functools import partial, reduce

from torchkiln.common.gpus import WARP
from torchkiln.dialect import Map
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.scalar import (
    LOOKUP,
    READ,
    Scalar,
    combine,
    contains,
    identity_of,
    number,
    select,
    tensors_in,
    walk,
)
from torchkiln.ir.index import Index, minimum, to_index
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cuda.launch import CudaLaunch, at_width, own_vectors
from torchkiln.lowering.cuda.loading import below
from torchkiln.lowering.cuda.vectors import SCALARS, Width, join, lanes_for, split, vector_steps
from torchkiln.lowering.gpu.team import Team
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import fold, if_below, loop
from torchkiln.lowering.kernels.formulas import Formulas, Results
from torchkiln.lowering.kernels.launch import Kernel
from torchkiln.lowering.kernels.rounds import reduction_rounds
from torchkiln.lowering.kernels.vectors import integer

_Known = dict[Scalar, Scalar]

_LEAST_THREADS, _MOST_THREADS = 128, 512
_BUSY_THREADS = 512  # On each multiprocessor.
_LINE = 8  # Threads whose vectors fill a cache line.
_MOST_HELD_ELEMENTS = 64  # In one thread's registers.
_LARGEST_WIDE_FORMULA = 100  # Nodes. A longer one is bound by arithmetic, and short of registers.
_LEAST_DYNAMIC_DEPTH = 512  # The example may be far smaller than real inputs.


def lower(op: Map, launch: CudaLaunch) -> list[Tensor] | None:
    if all(0 in type.shape for type in op.types):
        return None
    formulas = Formulas(launch, op.body, op.shape)
    axes = [axis for axis, size in enumerate(op.shape) if size != 1]
    kept, reduced = ([x for x in axes if (x in op.axes) == which] for which in (False, True))
    # Vectors lie along the last group.
    along_depth = not kept or axes[-1] in op.axes
    formulas.groups = [axes] if not op.axes else [kept, reduced] if along_depth else [reduced, kept]
    results = Results(op, formulas, [launch.output(result) for result in op.results])
    width = _width(op, formulas, results)
    launch.note(width)
    if op.axes:
        _Reduction(op, launch, formulas, results, width, along_depth).run()
        return []

    def body(kernel: Kernel) -> None:
        for flat in own_vectors(kernel, launch.threads, width, product(op.shape)):
            results.store(kernel, [flat], None, {}, whole=True)

    grid = [ceil_div(product(op.shape), launch.threads * width.lanes)]
    launch.run(op.label, grid, partial(at_width, width=width, body=body))
    return []


def _width(op: Map, formulas: Formulas, results: Results) -> Width:
    if contains(op.body, LOOKUP) or len(list(walk(op.body))) > _LARGEST_WIDE_FORMULA:
        return Width(1)
    streams = [*formulas.streams(), *(x for x in results.outputs if x.layout.stride(-1) == 1)]
    sizes = [product(op.shape[axis] for axis in formulas.groups[-1])]
    sizes += [size for x in streams for size in vector_steps(x.layout)]
    # A vector must not straddle the end of what is broadcast.
    last_runs = (layout.grouped(formulas.groups).axes[-1] for layout in formulas.layouts)
    sizes += [runs[-1].size for runs in last_runs if runs and runs[-1].stride in (0, 1)]
    return Width.dividing(sizes, lanes_for([x.dtype for x in streams] or [op.type.dtype]))


class _Reduction:
    def __init__(
        self,
        op: Map,
        launch: CudaLaunch,
        formulas: Formulas,
        results: Results,
        width: Width,
        along_depth: bool,
    ) -> None:
        self.op, self.launch, self.formulas, self.results = op, launch, formulas, results
        self.width, self.along_depth = width, along_depth
        self.rounds = reduction_rounds(op.body)
        self.rows, self.depth = product(op.reduced_shape), product(op.shape[x] for x in op.axes)
        terms = [node.operands[0] for nodes in self.rounds for node in nodes]
        varying = [x for x in tensors_in(terms, READ) if x.type.count not in (1, self.rows)]
        self.reads = [node for node in walk(op.body) if node.op == READ and node.detail in varying]
        self.most_held = _MOST_HELD_ELEMENTS // (width.lanes * max(len(varying), 1))
        self.team = self._choose_team()

    def _lanes(self, lanes: int) -> tuple[int, int]:
        """A vector's extent in rows and in depth."""
        return (1, lanes) if self.along_depth else (lanes, 1)

    def _vectors_in_depth(self) -> int:
        depth = self.launch.estimate(self.depth)
        depth = depth if isinstance(self.depth, int) else max(depth, _LEAST_DYNAMIC_DEPTH)
        return -(-depth // self._lanes(self.width.lanes)[1])

    def _choose_team(self) -> Team:
        gpu, vectors = self.launch.gpu, self._vectors_in_depth()
        rows = -(-self.launch.estimate(self.rows) // self._lanes(self.width.lanes)[0])
        most = (
            _MOST_THREADS
            if self.along_depth
            else _MOST_THREADS // min(_LINE, 1 << rows.bit_length() - 1)
        )
        each = max(min(gpu.vectors_in_flight, self.most_held), 1)
        size = 1
        while size < most and size < vectors:
            is_idle = rows * size < _BUSY_THREADS * gpu.multiprocessors and 2 * size <= vectors
            if not (is_idle or size * each < vectors or (self.along_depth and size < _LINE)):
                break
            size *= 2
        if self.along_depth:
            return Team(size, 1, max(size, _LEAST_THREADS), WARP)
        threads = max(size * _MOST_THREADS // most, _LEAST_THREADS)
        return Team(size, threads // size, threads, WARP)

    def run(self) -> None:
        self.launch.threads = self.team.threads
        self.launch.note(self.team.size)
        each = self.team.count * self._lanes(self.width.lanes)[0]
        body = partial(at_width, width=self.width, body=self._body)
        self.launch.run(self.op.label, [ceil_div(self.rows, each)], body)

    def _position(self, row: Index, level: Index) -> list[Index]:
        return [row, level] if self.along_depth else [level, row]

    def _body(self, kernel: Kernel) -> None:
        thread, lanes = thread_number(), self._lanes(kernel.vectors.lanes)[0]
        count, each = kernel.size(self.rows), self.team.count * self._lanes(self.width.lanes)[0]
        for first in loop(0, each, self.team.count * lanes):
            own_row = kernel.place[0] * each + first + self.team.number(thread) * lanes
            # A thread past the last row repeats it, since every thread must reach each barrier.
            self._row(kernel, minimum(own_row, count - lanes), own_row)

    def _row(self, kernel: Kernel, row: Index, own_row: Index) -> None:
        thread, lanes = thread_number(), self._lanes(kernel.vectors.lanes)[1]
        member, depth, span = (
            self.team.member(thread),
            kernel.size(self.depth),
            self.team.size * lanes,
        )
        # A dynamic depth may be zero, and then there is nothing to read ahead.
        turns = min(-(-self._vectors_in_depth() // self.team.size), self.most_held)
        held: list[tuple[Index, _Known]] = []
        for level in (
            member * lanes + turn * span for turn in range(turns if self.depth != 0 else 0)
        ):
            held.append((level, self._read(kernel, row, level)))
        is_all_held = isinstance(depth, int) and depth <= len(held) * span
        rest = (0, 0, 1) if is_all_held else (member * lanes + len(held) * span, depth, span)
        known: _Known = {}

        for nodes in self.rounds:
            sums = [
                number(identity_of(x.detail, x.dtype), accumulator_dtype(x.dtype)) for x in nodes
            ]
            for level, reads in held:
                new = self._accumulate(
                    kernel, nodes, known | reads, row, self._within(kernel, level), sums
                )
                sums = kernel.vectors.evaluate(
                    [select(below(level, depth), *pair) for pair in zip(new, sums)]
                )
            sums = fold(
                kernel.vectors, rest, sums, partial(self._accumulate, kernel, nodes, known, row)
            )
            for node, own in zip(nodes, sums):
                known[node] = kernel.vectors.now(
                    self._total(kernel, node.detail, own).to(node.dtype)
                )

        for _ in if_below(own_row, kernel.size(self.rows)):
            for _ in if_below(member, 1):
                self.results.store(kernel, self._position(row, 0), None, known, whole=False)
            for level, reads in held:
                for _ in if_below(level, depth):
                    self.results.store(
                        kernel, self._position(row, level), None, known | reads, whole=True
                    )
            for level in loop(*rest):
                self.results.store(kernel, self._position(row, level), None, known, whole=True)

    def _within(self, kernel: Kernel, level: Index) -> Index:
        present = below(level, kernel.size(self.depth))
        return to_index(SCALARS.number(select(present, integer(level), 0)))

    def _read(self, kernel: Kernel, row: Index, level: Index) -> _Known:
        position = self._position(row, self._within(kernel, level))
        return dict(zip(self.reads, self.formulas.evaluate(kernel, self.reads, position, None)))

    def _accumulate(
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
        if self.along_depth:
            elements = [SCALARS.now(reduce(partial(combine, kind), elements))]
        return join(self.team.combined(kernel, thread_number(), kind, elements))
