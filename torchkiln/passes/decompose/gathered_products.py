"""Matrices that are not constants, times a vector each, as reductions.

A reduction reads each matrix where it lies, with no packing. It also fuses with a lookup that picks
the matrices from a table, as a mixture of experts does.
"""

from torchkiln.analysis.layout import locate
from torchkiln.dialect import Map, Matmul, build, producer
from torchkiln.dialect.scalar import LOOKUP, read, tensors_in
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.legalize.expand import finished

PASS = Pass("gathered-products", "Multiply looked-up matrices by vectors, without copying them")
OF_INPUTS = Pass(
    "vector-products", "Multiply a row by a matrix that is an input, without packing it"
)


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
    return (
        _reduced(op, matrices, vectors, axis) if matrices.shape[:-2] == op.type.shape[:-2] else None
    )


@OF_INPUTS.rewrite(Matmul)
def of_input(op: Matmul) -> Tensor | None:
    stored, layout = locate(op.rhs)
    if op.rhs.rank != 2 or product(op.lhs.shape[:-1]) != 1 or stored.op or 0 in op.rhs.shape:
        return None
    row = build.reshape(op.lhs, (1, op.rhs.shape[0]))
    if layout.stride(0) == 1:
        return _reduced(op, build.move_axis(op.rhs, 0, 1), build.reshape(row, row.shape[::-1]), 1)
    return _reduced(op, op.rhs, row, 0)


def _reduced(op: Matmul, matrices: Tensor, vectors: Tensor, axis: int) -> Tensor | None:
    if op.parts > 1 or not matrices.dtype.is_float:
        return None
    turned = build.reshape(vectors, (*vectors.shape[:-2], *vectors.shape[:-3:-1]))
    total = (read(matrices).widened() * read(turned).widened()).reduce("sum")
    return finished(op, *build.compute_all(matrices.shape, [], [total], [axis], "matmul"))
