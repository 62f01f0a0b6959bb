"""A concatenation of a few pieces as a map, which can fuse with its neighbours."""

from torchkiln.dialect import Concat, build
from torchkiln.dialect.scalar import indices, lookup, select
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor

PASS = Pass("concat-to-map", "Turn a concatenation of a few pieces into kiln.map")

_MOST_PIECES = 4  # Each element tries every piece.


@PASS.rule(Concat)
def to_map(op: Concat) -> Tensor | None:
    if len(op.inputs) > _MOST_PIECES:
        return None
    at = indices(op.type.shape)
    position = at[op.axis]
    start: Size = 0
    value = lookup(op.inputs[0], at)
    for before, piece in zip(op.inputs, op.inputs[1:]):
        start += before.shape[op.axis]
        at[op.axis] = position - start
        value = select(position < start, value, lookup(piece, at))
    return build.compute(op.type.shape, value, "concat")
