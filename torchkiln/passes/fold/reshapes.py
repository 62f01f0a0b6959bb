"""Moving a reshape below an elementwise map, so that the map meets the op that feeds it."""

from dataclasses import replace
from functools import partial

from torchkiln.analysis.axis_groups import axis_groups, carried
from torchkiln.dialect import Fused, Map, Reshape, build, producer
from torchkiln.dialect.scalar import INDEX, READ, Scalar, contains, substitute, tensors_in
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("sink-reshapes", "Move reshapes below elementwise maps, where that lets them fuse")


def _read_from(views: dict[Tensor, Tensor], node: Scalar) -> Scalar | None:
    return replace(node, detail=views[node.detail]) if node.op == READ else None


@PASS.rewrite(Map)
def sink(op: Map) -> list[Tensor] | None:
    if op.axes or contains(op.body, INDEX):
        return None
    reads = tensors_in(op.body, READ)
    for tensor in reads:
        view = producer(tensor, Reshape)
        if not view or tensor.shape != op.shape or not producer(view.input, Fused, Map):
            continue
        shape = view.input.shape
        groups = axis_groups(op.shape, shape)
        if groups is None or len(tensor.readers) > 1 or len(view.input.readers) > 1:
            continue
        shapes = {other: carried(other, op.shape, shape, groups) for other in reads}
        if None in shapes.values():
            continue
        views = {other: build.reshape(other, sizes or ()) for other, sizes in shapes.items()}
        body = substitute(op.body, partial(_read_from, views))
        sunk = op.but(shape=shape, body=body, types=tuple(t.with_shape(shape) for t in op.types))
        return [build.reshape(result, op.shape) for result in sunk.emit_all()]
    return None
