"""What each call must satisfy and what it costs, read from the `kiln` ops before lowering."""

from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.common.dtypes import I32
from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import symbols_in
from torchkiln.common.signature import Rule, Signature
from torchkiln.dialect import Check, Op, Reshape, Scatter, build, producer, scalar
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.movement import View
from torchkiln.dialect.rules import InvalidOp, assumptions, at_least
from torchkiln.ir.builder import create
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.program import Program, body_of, ops_in, update_function_type
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType


def record_assumptions(program: Program, signatures: Sequence[Signature]) -> None:
    """Add the rules on dynamic sizes that the ops need. They keep every access in bounds."""
    for function, signature in zip(program.functions, signatures):
        rules = {rule.condition: rule for rule in signature.rules}
        own = {symbol.name for symbol in signature.symbols}
        rules = {x: Rule(x, line) for x, line in program.assumed if symbols_in(x) <= own} | rules
        for raw in ops_in(body_of(function)):
            if op := as_kind(raw, Op):
                line = source_line(raw.location)
                with assumptions() as assumed:
                    try:
                        op.verify()
                    except InvalidOp as error:
                        raise KilnError(f"{op.NAME}{at_line(line)} {error}.") from None
                    for size in (size for type in op.types for size in type.shape):
                        at_least(size, 0)
                rules = {condition: Rule(condition, line) for condition in assumed} | rules
        signature.rules = list(rules.values())


def return_checks(program: Program, signatures: Sequence[Signature]) -> None:
    """Make one more result of the checks: the number of the first that failed, or -1."""
    for function, signature in zip(program.functions, signatures):
        *ops, terminator = ops_in(body_of(function))
        checks = [check for op in ops if (check := as_kind(op, Check))]
        if not checks:
            continue
        signature.checks = [check.message for check in checks]
        with ir.InsertionPoint(terminator):
            first = scalar.number(-1, I32)
            for number, check in reversed(list(enumerate(checks))):
                first = scalar.select(scalar.read(build.reshape(check.failed, ())), number, first)
                if number % 8 == 0:  # A dispatch can bind only so many buffers.
                    first = scalar.read(status := build.compute((), first, "check"))
            results = list(terminator.operands)
            results.insert(len(signature.outputs) + len(signature.changed_inputs), status.value)
            create("func.return", results)
        for op in (terminator, *(check.origin for check in checks)):
            op.erase()
        update_function_type(function)


def record_costs(program: Program, signatures: Sequence[Signature]) -> None:
    for function, signature in zip(program.functions, signatures):
        *raw_ops, terminator = ops_in(body_of(function))
        ops = [op for raw in raw_ops if (op := as_kind(raw, Op))]
        signature.work = str(sum(op.work for op in ops))
        # IREE reuses a buffer for later tensors of the same size, so about two of each are live.
        made = (type for op in ops if not isinstance(op, View) for type in op.types)
        returned = (Tensor(value).type for value in terminator.operands)
        signature.memory = str(2 * sum(set(map(_bytes, made))) + sum(map(_bytes, returned)))


def _bytes(type: TensorType) -> Size:
    return type.count * type.dtype.bytes


def record_overwrites(program: Program, signatures: Sequence[Signature]) -> None:
    """Find the state that only scatters change, which can stay in its buffer."""
    for function, signature in zip(program.functions, signatures):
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
