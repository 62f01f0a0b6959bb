"""Evaluating an op's formulas, such as its epilogue, inside its kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchkiln.analysis.layout import Groups, Layout
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import I64
from torchkiln.dialect import Fused, Map
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    CHEAP,
    CONSTANT,
    INDEX,
    LOOKUP,
    READ,
    Scalar,
    cost_of,
    number,
    select,
    tensors_in,
    walk,
)
from torchkiln.ir.index import Index, to_index
from torchkiln.ir.sizes import Shape
from torchkiln.ir.torch_ops import SIZE
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Launch
from torchkiln.lowering.kernels.memory import Position
from torchkiln.lowering.kernels.vectors import (
    ALWAYS,
    NOTHING,
    Known,
    Mask,
    Resolver,
    Vectors,
    both,
    first_lane,
    integer,
    is_uniform,
)

TOGETHER = 4  # How many vectors to compute in step with each other.


class Point(NamedTuple):
    """Where to evaluate a formula, and with what."""

    position: Position
    mask: Mask = None
    accs: Sequence[Scalar] = ()  # The op's accumulators.
    below: tuple[Index, Index] | None = None  # It is stored only if the first is below the second.
    known: Known = NOTHING

    def if_stored(self) -> Iterator[None]:
        return if_below(*self.below or (0, 1))


class Formulas:
    """Formulas over `shape`, with the buffers that they read.

    A kernel sees the axes in `groups`, each group as one axis, and gives positions likewise.
    """

    def __init__(self, launch: Launch, formulas: Sequence[Scalar], shape: Shape) -> None:
        self._cost = cost_of(formulas)
        launch.note_formulas(formulas)
        self._reads = {tensor: launch.input(tensor) for tensor in tensors_in(formulas, READ)}
        self._tables = {tensor: launch.input(tensor) for tensor in tensors_in(formulas, LOOKUP)}
        self._layouts: dict[object, Layout] = {
            tensor: operand.layout.broadcast(shape) for tensor, operand in self._reads.items()
        }
        for axis in {node.detail for node in walk(formulas) if node.op == INDEX}:
            self._layouts[axis] = Layout.counting(shape, axis + len(shape))
        self.groups: Groups = [[axis] for axis in range(len(shape))]

    @property
    def layouts(self) -> list[Layout]:
        return list(self._layouts.values())

    @property
    def are_contiguous(self) -> bool:
        return all(layout.grouped(self.groups).stride(-1) in (0, 1) for layout in self.layouts)

    @property
    def are_light(self) -> bool:
        """Whether a vector takes only a few instructions, so that unrolling them is cheap."""
        return self._cost <= CHEAP and self.are_contiguous

    def streams(self) -> list[Operand]:
        """Returns the operands that have an element of their own at every position."""
        grouped = (
            Operand(x.binding, x.dtype, self._layouts[tensor].grouped(self.groups))
            for tensor, x in self._reads.items()
        )
        return [
            x
            for x in grouped
            if x.layout.stride(-1) == 1
            and all(run.stride != 0 for axis in x.layout.axes for run in axis)
        ]

    def evaluate(
        self,
        kernel: Kernel,
        roots: Sequence[Scalar],
        position: Position,
        mask: Mask,
        *,
        axis: int = -1,
        accs: Sequence[Scalar] = (),
        known: Known = NOTHING,
    ) -> list[Scalar]:
        """Evaluates formulas at a vector of positions along `axis`.

        `accs` are the op's accumulators.
        """
        point = Point(position, mask, accs, known=known)
        return self.evaluate_each(kernel, roots, [point], axis)[0]

    def evaluate_each(
        self, kernel: Kernel, roots: Sequence[Scalar], points: Sequence[Point], axis: int = -1
    ) -> list[list[Scalar]]:
        cases = [(point.known, self._resolver(kernel, point, axis)) for point in points]
        return kernel.vectors.evaluate_each(roots, cases)

    def _resolver(self, kernel: Kernel, point: Point, axis: int) -> Resolver:
        position, mask, accs, *_ = point

        def resolve(node: Scalar, operands: list[Scalar]) -> Scalar | None:
            if node.op == ACCUMULATOR:
                return accs[node.detail]
            if node.op == SIZE:
                return kernel.size_as_number(node.detail)
            if node.op == LOOKUP:
                return _look_up(
                    kernel, self._tables[node.detail], node.detail.shape, operands, mask
                )
            if node.op not in (READ, INDEX):
                return None
            layout = self._layouts[node.detail].grouped(self.groups)
            if node.op == READ:
                operand = self._reads[node.detail]
                return kernel[Operand(operand.binding, operand.dtype, layout)].load(
                    position, mask, axis
                )
            at = kernel.addressing(layout)
            if at.step(axis) in (0, 1):
                first = integer(at.offset(position))
                return kernel.vectors.counting(first) if at.step(axis) else first
            start, distances = at.lanes(position, axis)
            return distances.to(I64) + integer(start)

        return resolve


def _as_index(vectors: Vectors, position: Scalar) -> Index:
    """Converts to an index by a detour that folds away, since SPIR-V cannot cast a bool to one."""
    return -1 - to_index(vectors.number(~position))


def _look_up(kernel: Kernel, table: Operand, shape: Shape, at: list[Scalar], mask: Mask) -> Scalar:
    """Emits a contiguous load where the indices allow one, and a gather where not."""
    vectors, buffer = kernel.vectors, kernel[table]
    start = integer(kernel.size(table.layout.offset))
    distances: Scalar | None = None
    present: Mask = None
    counts_up = False
    for index, size, runs in zip(at, shape, table.layout.axes):
        if not (index.op == CONSTANT and isinstance(size, int) and 0 <= index.detail < size):
            inside = index.compare("ge", 0) & (index < integer(kernel.size(size)))
            present, mask = (
                (both(present, inside), mask)
                if is_uniform(index)
                else (present, both(mask, inside))
            )
        first = first_lane(index)
        if first is not None and not counts_up and len(runs) == 1 and runs[0].stride == 1:
            start, counts_up = start + first, True
            continue
        offset, rest = number(0, I64), index
        for run in reversed(runs):
            extent = (
                integer(kernel.size(run.size)).max(1) if not isinstance(run.size, int) else run.size
            )
            offset += (rest if run is runs[0] else rest % extent) * integer(kernel.size(run.stride))
            rest = rest / extent
        if is_uniform(index):
            start += offset
        elif any(run.stride != 0 for run in runs):
            distances = offset if distances is None else distances + offset
    if distances is None and not counts_up:
        present = ALWAYS if present is None else present
        if all(isinstance(size, int) for size in shape):
            found = buffer.memory.element(_as_index(vectors, select(present, start, 0)))
        else:  # The table may be empty.
            found = buffer.memory.element_if(present, _as_index(vectors, start))
        return select(present if mask is None else present & mask, found, 0)
    base, mask = to_index(vectors.number(start)), both(mask, present)
    if distances is None and counts_up:
        return buffer.memory.load(base, mask)
    distances = number(0, I64) if distances is None else distances
    distances = vectors.counting(number(0, I64)) + distances if counts_up else distances
    may_be_empty = not all(isinstance(size, int) and size for size in shape)
    if mask is None or may_be_empty or not vectors.GATHERS_BY_LANE:
        return buffer.memory.gather(base, distances, mask)
    # A lane outside the mask reads the first element, so that no lane needs a branch.
    origin, mask = kernel.size(table.layout.offset), vectors.now(mask)
    offsets = select(mask, start - integer(origin) + distances, 0)
    return select(mask, buffer.memory.gather(origin, offsets, None), 0)


class Epilogue:
    """Finishes an op's accumulators and stores them. The last group is the vector axis."""

    def __init__(self, launch: Launch, op: Fused, groups: Groups, *, aligned: bool = True) -> None:
        self._formula = op.epilogue
        launch.aligned = aligned
        self._formulas = Formulas(launch, [op.epilogue], op.type.shape)
        self._formulas.groups = groups
        self._output = launch.output(op.result).grouped(groups)

    @property
    def is_light(self) -> bool:
        return self._formulas.are_light and self._output.layout.stride(-1) == 1

    def prefetch(self, kernel: Kernel, row: Position, column: Index, count: int) -> None:
        """Prefetches what `count` columns of a row will load and store."""
        stored = [self._output] if self._output.layout.stride(-1) == 1 else []
        for stream in [*self._formulas.streams(), *stored]:
            for at in range(0, count, CACHE_LINE // stream.dtype.bytes):
                kernel[stream].prefetch([*row, column + at])

    def store(self, kernel: Kernel, position: Position, accs: Sequence[Scalar], mask: Mask) -> None:
        self.store_each(kernel, [Point(position, mask, accs)])

    def store_each(self, kernel: Kernel, points: Sequence[Point]) -> None:
        output = kernel[self._output]
        for start in range(0, len(points), TOGETHER):
            some = points[start : start + TOGETHER]
            values = self._formulas.evaluate_each(kernel, [self._formula], some)
            for point, (value,) in zip(some, values):
                for _ in point.if_stored():
                    output.store(
                        point.position, value.reinterpreted(self._output.dtype), point.mask
                    )


class Results:
    """Stores a map's results. `outputs` are seen through the groups of `formulas`."""

    def __init__(self, op: Map, formulas: Formulas, outputs: Sequence[Operand]) -> None:
        self._op, self._formulas = op, formulas
        self.outputs = [
            replace(x, layout=x.layout.broadcast(op.shape).grouped(formulas.groups))
            for x in outputs
        ]

    def store(
        self,
        kernel: Kernel,
        position: Position,
        mask: Mask,
        known: Known,
        *,
        whole: bool,
    ) -> None:
        self.store_each(kernel, [Point(position, mask, known=known)], whole=whole)

    def store_each(self, kernel: Kernel, points: Sequence[Point], *, whole: bool) -> None:
        """Stores either the results of the whole shape, or the reduced ones."""
        op = self._op
        chosen = [i for i, type in enumerate(op.types) if (type.shape == op.shape) == whole]
        roots = [op.body[i] for i in chosen]
        for point, values in zip(points, self._formulas.evaluate_each(kernel, roots, points)):
            for output, value in zip((self.outputs[i] for i in chosen), values):
                kernel[output].store(point.position, value.reinterpreted(output.dtype), point.mask)


def vectors_along(vectors: Vectors, length: int) -> Iterator[list[tuple[Index, Mask]]]:
    """Loops over a row a few vectors at a time. Yields where each vector starts, and its mask."""
    step = TOGETHER * vectors.lanes
    whole = length // step * step
    for start in loop(0, whole, step):
        yield [(start + at, None) for at in range(0, step, vectors.lanes)]
    if whole < length:
        yield [(at, vectors.mask(length - at)) for at in range(whole, length, vectors.lanes)]


def each_axis(rank: int) -> Groups:
    return [[axis] for axis in range(rank)]
