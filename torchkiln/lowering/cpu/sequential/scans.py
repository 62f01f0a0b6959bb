"""A scan, one step after another. Its vectors lie across the axis, or for a lone sum along it."""

from functools import partial

from torchkiln.common.dtypes import F32, F64, I64
from torchkiln.dialect import Scan
from torchkiln.dialect.scalar import Scalar, combine, identity_of, number, select
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import changed_if, fold
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import ALWAYS, Scalars, Vectors, integer


def plan(op: Scan, launch: CpuLaunch) -> Plan:
    outer, length, inner = op.input.shape
    source = launch.input(op.input)
    outputs = [launch.output(result) for result in op.results]
    # As eager does, which keeps a long sum accurate.
    dtype = F64 if op.type.dtype is F32 and op.kind in ("sum", "product") else op.type.dtype
    start = [number(identity_of(op.kind, dtype), dtype), number(0, I64)][: len(outputs)]

    def advanced(state: list[Scalar], x: Scalar, at: Index) -> list[Scalar]:
        if len(state) == 1:
            return [combine(op.kind, state[0], x)]
        leads = x.compare("ge" if op.kind == "max" else "le", state[0]) | x.is_nan()
        return [select(leads, x, state[0]), select(leads, integer(at), state[1])]

    def body(kernel: Kernel) -> None:
        row, column = kernel.place[0], kernel.place[1] * kernel.vectors.lanes
        vectors = Scalars() if inner == 1 else kernel.vectors
        mask = None if inner == 1 else vectors.tail_mask(column, kernel.size(inner))

        def step(at: Index, state: list[Scalar]) -> list[Scalar]:
            position = [row, at, column]
            x = vectors.now(kernel[source].load(position, mask).to(dtype))
            # A new extreme is rare, and a branch spares each step the wait for the one before.
            is_rare = len(state) > 1 and inner == 1
            may_change = ~state[0].compare("gt" if op.kind == "max" else "lt", x)
            change = partial(advanced, state, x, at)
            state = changed_if(vectors, may_change if is_rare else ALWAYS, state, change)
            for output, value in zip(outputs, state):
                kernel[output].store(position, value.to(output.dtype), mask)
            return state

        fold(vectors, (0, kernel.size(length), 1), start, step)

    def by_vectors(kernel: Kernel) -> None:
        row, vectors, count = kernel.place[0], kernel.vectors, kernel.size(length)
        target = kernel[outputs[0].grouped([[0], [1, 2]])]

        def step(is_last: bool, at: Index, state: list[Scalar]) -> list[Scalar]:
            mask = vectors.tail_mask(at, count) if is_last else None
            x = kernel[source].load([row, at, 0], mask, axis=1).to(dtype)
            sums = vectors.now(state[0] + _prefix_sums(vectors, x))
            target.store([row, at], sums.to(outputs[0].dtype), mask)
            return [vectors.shuffle(sums, sums, [vectors.lanes - 1] * vectors.lanes)]

        whole = count // vectors.lanes * vectors.lanes
        state = fold(vectors, (0, whole, vectors.lanes), start, partial(step, False))
        fold(vectors, (whole, count, vectors.lanes), state, partial(step, True))

    # Regrouping is exact for integers, and f32 terms cannot overflow their f64 sums.
    regroups = op.kind == "sum" and op.type.dtype is not F64 and inner == 1
    is_contiguous = source.layout.stride(1) == outputs[0].layout.stride(1) == 1
    grid = [outer, ceil_div(inner, launch.machine.lanes)]
    return Plan("scan", launch, grid, by_vectors if regroups and is_contiguous else body)


def _prefix_sums(vectors: Vectors, x: Scalar) -> Scalar:
    """Sums across the lanes by Sklansky's method: each upper half adds its lower half's total."""
    lanes, zeros = vectors.lanes, number(0, x.dtype)
    for half in (1 << level for level in range(lanes.bit_length() - 1)):
        picks = [lane // half * half - 1 if lane & half else lanes for lane in range(lanes)]
        x = vectors.now(x + vectors.shuffle(x, zeros, picks))
    return x
