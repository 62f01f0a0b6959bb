"""A scan, one step after another. Its vectors lie across the axis, if anything does."""

import math

from torchkiln.common.dtypes import BOOL, F32, F64, I64
from torchkiln.dialect import Scan
from torchkiln.dialect.scalar import Scalar, combine, identity_of, number, select
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import Scalars, integer


def plan(op: Scan, launch: CpuLaunch) -> Plan:
    outer, length, inner = op.input.shape
    source = launch.input(op.input)
    outputs = [launch.output(result) for result in op.results]
    # As eager does, which keeps a long sum accurate.
    dtype = F64 if op.type.dtype is F32 and op.kind in ("sum", "product") else op.type.dtype
    start = [number(identity_of(op.kind, dtype), dtype)]
    start += [number(0, I64), number(0, BOOL)] if len(outputs) > 1 else []

    def advanced(state: list[Scalar], x: Scalar, at: Index) -> list[Scalar]:
        if len(state) == 1:
            return [combine(op.kind, state[0], x)]
        # Whether a NaN has come is kept apart, so that a step waits for only one instruction.
        extreme, position, is_lost = state
        stays = extreme.compare("gt" if op.kind == "max" else "lt", x)
        leads = x.is_nan() | ~(stays | is_lost)
        return [
            select(stays, extreme, x),
            select(leads, integer(at), position),
            is_lost | x.is_nan(),
        ]

    def body(kernel: Kernel) -> None:
        row, column = kernel.place[0], kernel.place[1] * kernel.vectors.lanes
        vectors = Scalars() if inner == 1 else kernel.vectors
        mask = None if inner == 1 else vectors.tail_mask(column, kernel.size(inner))

        def step(at: Index, state: list[Scalar]) -> list[Scalar]:
            position = [row, at, column]
            state = vectors.evaluate(
                advanced(state, kernel[source].load(position, mask).to(dtype), at)
            )
            total = (
                select(state[2], math.nan, state[0]) if state[2:] and dtype.is_float else state[0]
            )
            for output, value in zip(outputs, [total, *state[1:]]):
                kernel[output].store(position, value.to(output.dtype), mask)
            return state

        fold(vectors, (0, kernel.size(length), 1), start, step)

    return Plan("scan", launch, [outer, ceil_div(inner, launch.machine.lanes)], body)
