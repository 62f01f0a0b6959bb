"""The table of a program's kernels, and the dispatch ops that call them."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.schedules import Choice
from torchkiln.dialect import Fused, Map
from torchkiln.dialect.base import as_kind
from torchkiln.ir.builder import create, parse_type, segments
from torchkiln.ir.index import index_value
from torchkiln.ir.locations import current_line, source_line
from torchkiln.ir.program import Program, current_program, torch_ops
from torchkiln.ir.rewrite import replace_uses
from torchkiln.ir.sizes import Size, estimate, product, symbol
from torchkiln.ir.tensor import Tensor, after_erasure, from_builtin, results_of, to_builtin
from torchkiln.ir.torch_ops import op_name
from torchkiln.ir.unbacked import at_bounds
from torchkiln.lowering.host.shape_materialization import AT_START, DISPATCH, WORKLOAD, Sizes
from torchkiln.lowering.kernels.deduplication import key_of, symbols_within
from torchkiln.lowering.kernels.executable import emit
from torchkiln.lowering.kernels.launch import Plan, Source

_MOST_NUMBERS = 32  # That IREE passes to a kernel: the dynamic sizes, and each buffer's offset.

_HEAVY_WORK = 1 << 20


@dataclass(frozen=True)
class Work:
    """What a generated kernel does, for profiles. The counts are size expressions."""

    op: str
    source: str | None
    flops: str
    bytes: str


@dataclass(frozen=True)
class Executable:
    """A kernel that any number of ops dispatch. Its code is emitted last, and only if needed."""

    name: str
    plan: Plan
    symbols: list[str]  # The dynamic sizes that it takes.
    work: Work | None  # None if it runs only when the module starts.


@dataclass
class KernelTable:
    """What the lowering stage produces beside the IR."""

    executables: dict[Hashable, Executable] = field(default_factory=dict)  # By `key_of` a plan.
    dispatches: list[Work] = field(default_factory=list)  # Those that run at the example's sizes.
    called: list[str] = field(default_factory=list)  # The kernel of each dispatch in a call.
    choices: list[Choice] = field(default_factory=list)
    fallbacks: list[tuple[str, str | None]] = field(default_factory=list)  # Heavy ops, and lines.

    def dispatch(self, plan: Plan, done: dict[Plan, list[Tensor]] | None = None) -> list[Tensor]:
        """Inserts a call of the plan's kernel, after one of each plan that it reads."""
        launch, results_by_plan = plan.launch, {} if done is None else done
        launch.check_limits(plan.name)

        def tensor_of(source: Source) -> Tensor:
            if isinstance(source, Tensor):
                return source
            earlier, position = (source, 0) if isinstance(source, Plan) else source
            if earlier not in results_by_plan:
                results_by_plan[earlier] = self.dispatch(earlier, results_by_plan)
            return results_by_plan[earlier][position]

        inputs = [tensor_of(source) for source in launch.inputs]
        work = None if plan.at_start else _work_of(plan)
        executable = self._executable_for(plan, work)
        workgroups = launch.workgroups(product(plan.grid))
        if work and estimate(workgroups, current_program().sizes.examples):
            self.dispatches.append(work)
        self.called += [executable.name] if work else []
        results = _call(plan, executable.name, inputs, executable.symbols, workgroups)
        for (old, _), new in zip(launch.outputs, results):
            if old is not None:
                replace_uses(old, new)
        return results

    def _executable_for(self, plan: Plan, work: Work | None) -> Executable:
        if (key := key_of(plan)) not in self.executables:
            name = f"{re.sub(r'[^a-z0-9]+', '_', plan.name)}_{len(self.executables)}"
            symbols = sorted(symbols_within(key))
            if len(symbols) > (most := _MOST_NUMBERS - len(plan.launch.buffers)):
                raise KilnError(
                    f"the {plan.name}{current_line()} needs {len(symbols)} dynamic sizes, and a "
                    f"kernel can take {most}. Make some of them static."
                )
            self.executables[key] = Executable(name, plan, symbols, work)
        return self.executables[key]

    def note_fallbacks(self, program: Program) -> None:
        """Records the ops with much to compute that got no kernel of ours."""
        ours = (x for op in program.statements if (x := as_kind(op, Fused, Map)))
        works = [(x.origin, x.work) for x in ours]
        works += [(op, sum(x.type.count for x in results_of(op))) for op in torch_ops(program)]
        for op, work in works:
            if estimate(work, program.sizes.examples) >= _HEAVY_WORK:
                self.fallbacks.append((op_name(op).removeprefix("kiln."), source_line(op.location)))

    def emit_all(self, _program: Program) -> None:
        with after_erasure():
            for executable in self.executables.values():
                emit(executable.plan, executable.name, executable.symbols)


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
