"""A concatenation of a few pieces as a map, which can fuse with its neighbours."""

import itertools

from torchkiln.dialect import Concat, build
from torchkiln.dialect.scalar import indices, lookup, select
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.fuse.concats import joins_layers

PASS = Pass("concat-to-map", "Turn a concatenation of a few pieces into kiln.map")
EXCEPT_OF_LAYERS = Pass(PASS.name, PASS.summary)  # On a CPU they store its pieces in place.

_MOST_PIECES = 4  # Each element tries every piece.


@PASS.rewrite(Concat)
def to_map(op: Concat) -> Tensor | None:
    # A dense block joins its features again after each layer. Then only the last piece is new.
    joined = current_program().rewriter.memo
    start_of = joined.get((op.origin.block, op.axis, op.inputs[:-1]))
    pieces = (start_of, op.inputs[-1]) if start_of else op.inputs
    if len(pieces) > _MOST_PIECES:
        return None
    at = indices(op.type.shape)
    position = at[op.axis]
    start: Size = 0
    value = lookup(pieces[0], at)
    for before, piece in itertools.pairwise(pieces):
        start += before.shape[op.axis]
        at[op.axis] = position - start
        value = select(position < start, value, lookup(piece, at))
    whole = joined[op.origin.block, op.axis, op.inputs] = build.compute(
        op.type.shape, value, "concat"
    )
    return whole


@EXCEPT_OF_LAYERS.rewrite(Concat)
def unless_of_layers(op: Concat) -> Tensor | None:
    return None if joins_layers(op) else to_map(op)
