"""Moving a reshape below an elementwise map, so that the map meets the op that feeds it."""

from dataclasses import replace
from functools import partial

from torchkiln.analysis.axis_groups import axis_groups, carried
from torchkiln.dialect import Fused, Map, Reshape, build, producer
from torchkiln.dialect.scalar import (
    INDEX,
    READ,
    Scalar,
    contains,
    substitute,
    tensors_in,
    walk,
)
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Shape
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


def rebatched_epilogue(op: Fused, batch: Shape) -> Scalar:
    """Returns the epilogue for a result whose axes, all but the last two, are reshaped."""
    old, new = op.type.shape, (*batch, *op.type.shape[-2:])
    if old != new and any(x.op == INDEX and x.detail < -2 for x in walk([op.epilogue])):
        raise NoMatch("it uses the position along an axis that is then reshaped")
    groups = axis_groups(old, new)

    def change(node: Scalar) -> Scalar | None:
        if node.op != READ or old == new:
            return None
        shape = None if groups is None else carried(node.detail, old, new, groups)
        whole = node.detail if shape is not None else build.broadcast(node.detail, old)
        return replace(node, detail=build.reshape(whole, new if shape is None else shape))

    return substitute([op.epilogue], change)[0]
