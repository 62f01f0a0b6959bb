"""A scan, one step after another. Its vectors lie across the axis, if anything does."""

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
from torchkiln.lowering.kernels.vectors import ALWAYS, Scalars, integer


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

    return Plan("scan", launch, [outer, ceil_div(inner, launch.machine.lanes)], body)
