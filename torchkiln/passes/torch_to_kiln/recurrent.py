"""The steps of a recurrent layer. The front end has projected their inputs."""

from torchkiln.dialect import Recurrent, build
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("convert-recurrent", "Turn a direction of an LSTM, GRU or RNN into kiln.recurrent")


@PASS.rewrite("kiln.recur")
def recur(
    result: Tensor,
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None,
    kind: str,
    backwards: bool,
) -> list[Tensor]:
    return Recurrent(
        inputs=inputs,
        hidden=hidden,
        cell=cell,
        weight=build.transpose(weight, (1, 0)),
        bias=bias,
        kind=kind,
        backwards=backwards,
        projection=(build.transpose(projection, (1, 0)),) if projection else (),
        types=(result.type, cell.type),
    ).emit_all()
