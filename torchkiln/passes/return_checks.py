"""The checks of a function as one more result: the number of the first that failed, or -1."""

from torch_mlir import ir

from torchkiln.common.dtypes import I32
from torchkiln.dialect import Check, build, scalar
from torchkiln.dialect.base import as_kind
from torchkiln.ir.builder import create
from torchkiln.ir.program import Program, body_of, ops_in, update_function_type
from torchkiln.ir.rewrite import Step, erase


def _run(program: Program) -> None:
    for function, signature in zip(program.functions, program.signatures):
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
            erase(op)
        update_function_type(function)


STEP = Step("return-checks", "Return which check failed, for the runtime to report", _run)
