"""Choosing among an op's plans, and putting the chosen one in its place."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.dialect import Op
from torchkiln.ir.builder import create, parse_type, segments
from torchkiln.ir.index import index_value
from torchkiln.ir.locations import current_line, source_line
from torchkiln.ir.program import Shared, Work, current_program
from torchkiln.ir.rewrite import NoMatch, Replacement, replace_uses
from torchkiln.ir.sizes import Size, estimate, product, symbol
from torchkiln.ir.tensor import Tensor, from_builtin, to_builtin
from torchkiln.ir.unbacked import at_bounds
from torchkiln.lowering.host.shape_materialization import AT_START, DISPATCH, WORKLOAD, Sizes
from torchkiln.lowering.kernels.deduplication import key_of, symbols_within
from torchkiln.lowering.kernels.executable import emit
from torchkiln.lowering.kernels.launch import Launch, Plan

_MOST_NUMBERS = 32  # That IREE passes: the dynamic sizes, and each buffer's offset.

Planner = Callable[[Any, Any], Plan | None]  # From an op and a new launch.


def cheapest(
    new_launch: Callable[[Op], Launch[Any]], *planners: Planner
) -> Callable[[Op], Replacement]:
    """A rewrite that dispatches the plan of the fewest cycles."""

    def rewrite(op: Op) -> Replacement:
        plans, misses = list[Plan](), list[NoMatch]()
        for planner in planners:
            try:
                plans += filter(None, [planner(op, new_launch(op))])
            except NoMatch as miss:
                misses.append(miss)
        if misses and not plans:
            raise misses[0]
        best = min(plans, key=lambda plan: plan.cycles, default=None)
        return best.finish(_dispatch(best)) if best else None

    return rewrite


def _dispatch(plan: Plan) -> list[Tensor]:
    launch, program = plan.launch, current_program()
    launch.check_limits(plan.name)
    inputs = [_dispatch(x)[0] if isinstance(x, Plan) else x for x in launch.inputs]
    work = None if plan.at_start else _work_of(plan)
    if (key := key_of(plan)) not in program.kernels:
        name = f"{re.sub(r'[^a-z0-9]+', '_', plan.name)}_{len(program.kernels)}"
        symbols = sorted(symbols_within(key))
        if len(symbols) > (most := _MOST_NUMBERS - len(launch.buffers)):
            raise KilnError(
                f"the {plan.name}{current_line()} needs {len(symbols)} dynamic sizes, and a kernel "
                f"can take {most}. Make some of them static."
            )
        program.kernels[key] = Shared(name, symbols, work, partial(emit, plan, name, symbols))
    shared = program.kernels[key]
    workgroups = launch.workgroups(product(plan.grid))
    if work and estimate(workgroups, program.examples):  # Some run only for other sizes.
        program.launches.append(work)
    results = _call(plan, shared.name, inputs, shared.symbols, workgroups)
    for (old, _), new in zip(launch.outputs, results):
        if old is not None:
            replace_uses(old, new)
    return results


def _work_of(plan: Plan) -> Work:
    types = [x.type for x in plan.launch.inputs] + [type for _, type in plan.launch.outputs]
    traffic = sum(type.count * type.dtype.bytes for type in types)
    flops, bytes = (str(at_bounds(count)) for count in (plan.flops, traffic))
    return Work(plan.name, source_line(ir.Location.current), flops, bytes)


def _call(
    plan: Plan, kernel: str, inputs: list[Tensor], symbols: list[str], workgroups: Size
) -> list[Tensor]:
    sizes, index = Sizes(), parse_type("index")
    stored = [type for _, type in plan.launch.outputs]
    arguments = [to_builtin(tensor) for tensor in inputs]
    arguments += [index_value(sizes(symbol(name))) for name in symbols]
    input_sizes = [size for tensor in inputs for size in sizes.dynamic(tensor.shape)]
    output_sizes = [size for type in stored for size in sizes.dynamic(type.shape)]
    op = create(
        DISPATCH,
        [index_value(sizes(workgroups)), index_value(0), *arguments, *input_sizes, *output_sizes],
        [type.builtin for type in stored],
        entry_points=[ir.SymbolRefAttr.get([kernel, kernel])],
        operandSegmentSizes=segments(WORKLOAD, len(arguments), len(input_sizes), len(output_sizes)),
        tied_operands=[
            ir.IntegerAttr.get(index, plan.launch.tied.get(i, -1)) for i in range(len(stored))
        ],
    )
    if plan.at_start:
        op.attributes[AT_START] = ir.UnitAttr.get()
    return [from_builtin(result, type) for result, type in zip(op.results, stored)]
