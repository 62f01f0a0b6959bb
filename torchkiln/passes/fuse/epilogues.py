"""Moving an elementwise map into the epilogue of the op that feeds it."""

from torchkiln.dialect import Fused, Map, producer
from torchkiln.dialect.scalar import LOOKUP, READ, substitute, tensors_in
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor, program_order

PASS = Pass("fuse-epilogues", "Fuse elementwise maps into convolutions, matmuls and their kin")


@PASS.rewrite(Map)
def fuse(op: Map) -> Tensor | None:
    if op.axes or len(op.types) > 1:
        return None
    looked_up = tensors_in(op.body, LOOKUP)
    whole = [x for x in tensors_in(op.body, READ) if x.shape == op.shape and x not in looked_up]
    sources = [source for x in whole if (source := producer(x, Fused))]
    if not sources:
        return None
    alone = [source for source in sources if len(source.result.readers) == 1]
    if not alone:
        raise NoMatch("the tensor that it reads has a second reader")
    # The latest one, so that the others' results are ready and nothing waits longer in memory.
    last = max(alone, key=lambda source: program_order(source.origin))
    (epilogue,) = substitute(
        op.body,
        lambda node: last.epilogue if (node.op, node.detail) == (READ, last.result) else None,
    )
    if len(tensors_in([epilogue])) > Fused.MOST_TENSORS:
        raise NoMatch("one kernel would read too many tensors")
    return last.but(epilogue=epilogue, types=op.types).emit()
