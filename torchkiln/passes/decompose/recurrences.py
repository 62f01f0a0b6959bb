"""A recurrent layer as a matmul and a map for each step."""

from functools import partial

from torchkiln.dialect import Recurrent, build, control
from torchkiln.dialect.control import Tensors
from torchkiln.dialect.scalar import Scalar, read
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import static
from torchkiln.ir.tensor import Tensor

PASS = Pass("loop-recurrences", "Express kiln.recurrent as a loop")
WITHOUT_KERNELS = Pass("loop-projections", "The same, for the layers that have no CPU kernel")
UNROLLED = Pass("unroll-recurrences", "Express kiln.recurrent as its steps, one after another")


def _step(op: Recurrent, carried: Tensors, rows: Tensors) -> Tensors:
    (hidden, cell), width = carried, op.cell.shape[1]

    def gates(whole: Tensor) -> list[Scalar]:
        return [read(build.narrow(whole, 1, i * width, width)).widened() for i in range(op.gates)]

    products = build.matmul(hidden, op.weight, lambda total: total + read(op.bias).widened())
    new = op.advance(gates(rows[0]), gates(products), read(hidden).widened(), read(cell).widened())
    hidden, cell = (build.compute(cell.shape, x.to(cell.dtype), op.kind) for x in new)
    for projection in op.projection:
        hidden = build.convert(build.matmul(hidden, projection), cell.dtype)
    return [hidden, cell, hidden]


@PASS.rewrite(Recurrent)
def as_loop(op: Recurrent) -> list[Tensor]:
    _, cell, outputs = control.scan(
        partial(_step, op), [op.hidden, op.cell], [op.inputs], [op.type], backwards=op.backwards
    )
    return [outputs, cell]


@WITHOUT_KERNELS.rewrite(Recurrent)
def if_projected(op: Recurrent) -> list[Tensor] | None:
    return as_loop(op) if op.projection or not static(op.weight.shape) else None


@UNROLLED.rewrite(Recurrent)
def unrolled(op: Recurrent) -> list[Tensor]:
    (length, *row), order = static(op.inputs.shape) or (), -1 if op.backwards else 1
    state, outputs = [op.hidden, op.cell], []
    for at in range(length)[::order]:
        given = build.reshape(build.narrow(op.inputs, 0, at, 1), row)
        *state, output = _step(op, state, [given])
        outputs.append(build.with_rank(output, 3))
    return [build.concat(outputs[::order], 0), state[1]]
