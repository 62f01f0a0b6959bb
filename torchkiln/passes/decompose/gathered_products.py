"""Matrices that are picked from a table, times a vector each: a mixture of experts.

As a reduction, the product fuses with the lookup, and so reads each matrix where it lies.
"""

from torchkiln.dialect import Map, Matmul, build, producer
from torchkiln.dialect.scalar import LOOKUP, read, tensors_in
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.legalize.expand import finished

PASS = Pass("gathered-products", "Multiply looked-up matrices by vectors, without copying them")


def _is_gathered(matrices: Tensor) -> bool:
    source = producer(matrices, Map)
    if source is None or source.axes or matrices.rank < 3 or len(matrices.readers) > 1:
        return False
    tables = tensors_in(source.body, LOOKUP)
    return [x.shape[-2:] for x in tables] == [matrices.shape[-2:]] and 0 not in matrices.shape


@PASS.rewrite(Matmul)
def as_reduction(op: Matmul) -> Tensor | None:
    (rows, columns), rank = op.type.shape[-2:], op.type.rank
    if columns == 1 and _is_gathered(op.lhs):
        matrices, vectors, axis = op.lhs, op.rhs, rank - 1
    elif rows == 1 and _is_gathered(op.rhs):
        matrices, vectors, axis = op.rhs, op.lhs, rank - 2
    else:
        return None
    if op.parts > 1 or not matrices.dtype.is_float or matrices.shape[:-2] != op.type.shape[:-2]:
        return None
    turned = build.reshape(vectors, (*vectors.shape[:-2], *vectors.shape[:-3:-1]))
    total = (read(matrices).widened() * read(turned).widened()).reduce("sum")
    return finished(op, *build.compute_all(matrices.shape, [], [total], [axis], "matmul"))
