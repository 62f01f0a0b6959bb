"""The checks of a function as one more result: the number of the first that failed, or -1."""

from torch_mlir import ir

from torchkiln.common.dtypes import I32
from torchkiln.dialect import Check, build, scalar
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.unbacked import require
from torchkiln.ir.program import Program, body_of, is_nested, ops_in
from torchkiln.ir.rewrite import Step, erase, insert_results


def _run(program: Program) -> None:
    for op in filter(is_nested, program.statements):
        if check := as_kind(op, Check):  # Its flag could not leave the branch or the loop.
            with ir.InsertionPoint(op), op.location:
                require(~scalar.read(build.reshape(check.failed, ())), check.message)
            erase(op)
    for function, signature in program.entry_points:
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
        for check in checks:
            erase(check.origin)
        position = len(signature.outputs) + len(signature.changed_inputs)
        insert_results(function, position, [status.value])


STEP = Step("return-checks", "Return which check failed, for the runtime to report", _run)
