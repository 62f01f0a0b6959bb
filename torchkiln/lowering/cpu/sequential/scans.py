"""A scan, one step after another. Its vectors lie across the axis, or for a lone row along it."""

import math
from collections.abc import Callable
from functools import partial

from torchkiln.common.dtypes import F32, F64, I64
from torchkiln.dialect import Scan
from torchkiln.dialect.scalar import Scalar, combine, identity_of, number, select
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import changed_if, either, fold
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import ALWAYS, Scalars, Vectors, integer, wrap

# Within these and their reciprocals, no grouping of a total and 16 factors leaves f64's range.
_MOST_FACTOR, _MOST_TOTAL = 2.0**30, 2.0**500

State = list[Scalar]  # The running result, and for an extreme its position.


def plan(op: Scan, launch: CpuLaunch) -> Plan:
    outer, _, inner = op.input.shape
    scan = _ScanKernel(op, launch)
    return Plan("scan", launch, [outer, ceil_div(inner, launch.machine.lanes)], scan.body())


class _ScanKernel:
    def __init__(self, op: Scan, launch: CpuLaunch) -> None:
        self.op, (_, self.length, self.inner) = op, op.input.shape
        self.source = launch.input(op.input)
        self.outputs = [launch.output(result) for result in op.results]
        self.finds = len(self.outputs) > 1  # The position of each extreme.
        # As eager does, which keeps a long sum accurate.
        self.widens = op.type.dtype is F32 and op.kind in ("sum", "product")
        self.dtype = dtype = F64 if self.widens else op.type.dtype
        self.start = [number(identity_of(op.kind, dtype), dtype), number(0, I64)][: len(op.results)]

    def body(self) -> Callable[[Kernel], None]:
        operands = (self.source, *self.outputs)
        if self.inner != 1 or any(x.layout.stride(1) != 1 for x in operands):
            return self._by_elements
        # Regrouping is exact for integers, and f32 terms cannot overflow their f64 sums.
        if self.op.kind == "sum" and self.op.type.dtype is not F64:
            return self._by_vectors
        has_shortcut = self.widens or self.finds
        return self._by_vectors_where_possible if has_shortcut else self._by_elements

    def _by_elements(self, kernel: Kernel) -> None:
        self._steps(kernel, 0, kernel.size(self.length), self.start)

    def _steps(self, kernel: Kernel, first: Index, stop: Index, state: State) -> State:
        row, column = kernel.place[0], kernel.place[1] * kernel.vectors.lanes
        is_lone = self.inner == 1
        vectors = Scalars() if is_lone else kernel.vectors
        mask = None if is_lone else vectors.tail_mask(column, kernel.size(self.inner))

        def step(at: Index, state: State) -> State:
            position = [row, at, column]
            x = vectors.now(kernel[self.source].load(position, mask).to(self.dtype))
            # A new extreme is rare, and a branch spares each step the wait for the one before.
            may_change = ~self._stays(state, x) if self.finds and is_lone else ALWAYS
            state = changed_if(vectors, may_change, state, partial(self._advanced, state, x, at))
            for output, value in zip(self.outputs, state):
                kernel[output].store(position, value.to(output.dtype), mask)
            return state

        return fold(vectors, (first, stop, 1), state, step)

    def _stays(self, state: State, x: Scalar) -> Scalar:
        return state[0].compare("gt" if self.op.kind == "max" else "lt", x)

    def _advanced(self, state: State, x: Scalar, at: Index) -> State:
        if not self.finds:
            return [combine(self.op.kind, state[0], x)]
        leads = x.compare("ge" if self.op.kind == "max" else "le", state[0]) | x.is_nan()
        return [select(leads, x, state[0]), select(leads, integer(at), state[1])]

    def _by_vectors(self, kernel: Kernel) -> None:
        row, vectors, count = kernel.place[0], kernel.vectors, kernel.size(self.length)
        (output,) = self.outputs

        def step(is_last: bool, at: Index, state: State) -> State:
            mask = vectors.tail_mask(at, count) if is_last else None
            x = kernel[self.source].load([row, at, 0], mask, axis=1).to(self.dtype)
            sums = vectors.now(state[0] + _across_lanes(vectors, "sum", x))
            kernel[output.grouped([[0], [1, 2]])].store([row, at], sums.to(output.dtype), mask)
            return [_last_lane(vectors, sums)]

        whole = count // vectors.lanes * vectors.lanes
        state = fold(vectors, (0, whole, vectors.lanes), self.start, partial(step, False))
        fold(vectors, (whole, count, vectors.lanes), state, partial(step, True))

    def _by_vectors_where_possible(self, kernel: Kernel) -> None:
        """Takes a vector at once if it holds no new extreme, or if its factors are moderate."""
        row, vectors, count = kernel.place[0], kernel.vectors, kernel.size(self.length)
        scalars = Scalars()

        def at_once(at: Index, state: State, x: Scalar) -> State:
            results = state
            if not self.finds:
                products = _across_lanes(vectors, "product", x.to(F64))
                results = [vectors.now(state[0] * products)]
                state = [state[0] * vectors.first(_last_lane(vectors, products))]
            for output, value in zip(self.outputs, results):
                kernel[output.grouped([[0], [1, 2]])].store([row, at], value.to(output.dtype))
            return state

        def step(at: Index, state: State) -> State:
            x = kernel[self.source].load([row, at, 0], axis=1).to(self.op.type.dtype)
            x, old = vectors.now(x), scalars.values(state)
            is_possible = self._stays(state, x) if self.finds else _may_regroup(state[0], x)
            new = either(
                vectors.is_full(is_possible),
                lambda: scalars.values(at_once(at, state, x)),
                lambda: scalars.values(self._steps(kernel, at, at + vectors.lanes, state)),
                [value.type for value in old],
            )
            return [wrap(value, like.dtype) for value, like in zip(new, state)]

        whole = count // vectors.lanes * vectors.lanes
        state = fold(scalars, (0, whole, vectors.lanes), self.start, step)
        self._steps(kernel, whole, count, state)


def _may_regroup(total: Scalar, factor: Scalar) -> Scalar:
    """Returns whether a product overflows or vanishes just as it does one factor after another."""

    def is_moderate(x: Scalar, most: float) -> Scalar:
        return (abs(x) < most) & (abs(x) > 1 / most)

    is_settled = total.equals(0) | ~(abs(total) < math.inf)
    return is_moderate(factor, _MOST_FACTOR) & (is_settled | is_moderate(total, _MOST_TOTAL))


def _last_lane(vectors: Vectors, x: Scalar) -> Scalar:
    return vectors.shuffle(x, x, [vectors.lanes - 1] * vectors.lanes)


def _across_lanes(vectors: Vectors, kind: str, x: Scalar) -> Scalar:
    """Scans the lanes by Sklansky's method: each upper half takes in its lower half's total."""
    lanes, identity = vectors.lanes, number(identity_of(kind, x.dtype), x.dtype)
    for half in (1 << level for level in range(lanes.bit_length() - 1)):
        picks = [lane // half * half - 1 if lane & half else lanes for lane in range(lanes)]
        x = vectors.now(combine(kind, x, vectors.shuffle(x, identity, picks)))
    return x
