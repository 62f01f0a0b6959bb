"""Recording what each call must satisfy and what it costs, from the `kiln` ops before lowering."""

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import symbols_in
from torchkiln.common.signature import ShapeGuard
from torchkiln.dialect import Op, Reshape, Scatter, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.invariants import InvalidOp, assumptions, at_least
from torchkiln.dialect.movement import View
from torchkiln.dialect.unbacked import require_guard
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.program import Program, body_of, ops_in, statements_in
from torchkiln.ir.rewrite import Step
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.ir.unbacked import at_bounds, origins_of


def _record_assumptions(program: Program) -> None:
    """Adds the shape guards that the ops need. They keep every access in bounds."""
    for function, signature in program.entry_points:
        guards = {guard.condition: guard for guard in signature.rules}
        own = {symbol.name for symbol in signature.symbols}
        guards = {
            x: ShapeGuard(x, line) for x, line in program.sizes.assumed if symbols_in(x) <= own
        } | guards
        for raw in statements_in(body_of(function)):
            if op := as_kind(raw, Op):
                line = source_line(raw.location)
                with assumptions() as assumed:
                    try:
                        op.verify()
                    except InvalidOp as error:
                        raise KilnError(f"{op.NAME}{at_line(line)} {error}.") from None
                    for size in (size for type in op.types for size in type.shape):
                        at_least(size, 0)
                for condition in dict.fromkeys(assumed):
                    if origins_of(condition):  # Nothing knows these before the call.
                        with ir.InsertionPoint(raw), raw.location:
                            require_guard(condition, line)
                    else:
                        guards = {condition: ShapeGuard(condition, line)} | guards
        signature.rules = list(guards.values())


def _record_costs(program: Program) -> None:
    for function, signature in program.entry_points:
        *raw_ops, terminator = statements_in(body_of(function))
        ops = [op for raw in raw_ops if (op := as_kind(raw, Op))]
        signature.work = str(at_bounds(sum(op.work for op in ops)))
        # IREE reuses a buffer for later tensors of the same size, so about two of each are live.
        made = (type for op in ops if not isinstance(op, View) for type in op.types)
        returned = (Tensor(value).type for value in terminator.operands)
        signature.memory = str(2 * sum(set(map(_bytes, made))) + sum(map(_bytes, returned)))


def _bytes(type: TensorType) -> Size:
    return at_bounds(type.count) * type.dtype.bytes


def _record_overwrites(program: Program) -> None:
    """Finds the state that only scatters change, which can stay in its buffer."""
    for function, signature in program.entry_points:
        block = body_of(function)
        arguments = dict(zip(signature.state, list(block.arguments)[len(signature.inputs) :]))
        returned = list(ops_in(block)[-1].operands)
        news = returned[len(returned) - len(signature.changed_state) :]
        for position, new in zip(signature.changed_state, news):
            tensor, scatters = Tensor(new), 0
            while step := producer(tensor, Reshape) or producer(tensor, Scatter):
                scatters += isinstance(step, Scatter)
                tensor = step.destination if isinstance(step, Scatter) else step.input
            if scatters and tensor.value == arguments[position] and len(tensor.readers) == 1:
                signature.overwritten_state.append(position)


GUARDS = Step("record-guards", "Note the shape guards that the ops need", _record_assumptions)
COSTS = Step("record-costs", "Estimate a call's operations and memory", _record_costs)
OVERWRITES = Step("record-overwrites", "Find the state that changes in place", _record_overwrites)
