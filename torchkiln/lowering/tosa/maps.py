"""`kiln.map` as TOSA."""

from torchkiln.dialect import Map
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.tosa import ops
from torchkiln.lowering.tosa.formulas import Translation

PASS = Pass("tosa-maps", "Lower kiln.map to TOSA")


@PASS.rewrite(Map)
def lower(op: Map) -> list[Tensor]:
    translate = Translation(ops.sizes_of(op.shape), op.axes)
    values = (ops.cast(translate(node), type.dtype) for node, type in zip(op.body, op.types))
    return [
        ops.deliver(ops.broadcast(x, ops.sizes_of(type.shape)), type)
        for x, type in zip(values, op.types)
    ]
