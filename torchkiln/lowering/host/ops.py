"""The host's own ops, as the scalar code that IREE's virtual machine runs."""

from torch_mlir import ir

from torchkiln.common.dtypes import I64
from torchkiln.common.signature import ABORTED
from torchkiln.dialect import Define, Require
from torchkiln.dialect.scalar import READ, Scalar
from torchkiln.ir.builder import create, scalar_type, value_of
from torchkiln.ir.index import to_index, to_integer
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor, to_builtin
from torchkiln.ir.torch_ops import LET, SIZE
from torchkiln.lowering.host.shape_materialization import Sizes
from torchkiln.lowering.portable.linalg import evaluate

PASS = Pass("lower-host", "Compute the sizes that depend on values, and test them, on the host")


def _computed(value: Scalar) -> ir.Value:
    sizes = Sizes()

    def resolve(node: Scalar, _operands: list[ir.Value]) -> ir.Value | None:
        if node.op == READ:
            return value_of("tensor.extract", [to_builtin(node.detail)], scalar_type(I64))
        return to_integer(sizes(node.detail)) if node.op == SIZE else None

    return evaluate([value], {}, resolve)[0]


class _Let:
    NAME = LET

    @staticmethod
    def of(op: ir.Operation) -> ir.Operation:
        return op


@PASS.rewrite(_Let)
def remember(op: ir.Operation) -> None:
    """Records an unbacked size's value. The op stays to the end, which keeps that value alive."""
    current_program().sizes.unbacked[op.attributes["symbol"].value].index = op.operands[0]


@PASS.rewrite(Define)
def define(op: Define) -> list[Tensor]:
    remember(create(LET, [to_index(_computed(op.value)).value], [], symbol=str(op.size)))
    return []


@PASS.rewrite(Require)
def require(op: Require) -> list[Tensor]:
    assert_that(_computed(op.holds), op.message)
    return []


def assert_that(holds: ir.Value, message: str) -> None:
    create("cf.assert", [holds], [], msg=f"{ABORTED}{message}{ABORTED}")
