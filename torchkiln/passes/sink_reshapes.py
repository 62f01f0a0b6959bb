"""Moving a reshape below an elementwise map, so that the map meets the op that feeds it."""

from dataclasses import replace
from functools import partial

from torchkiln.dialect import Fused, Map, Reshape, build, producer
from torchkiln.dialect.scalar import INDEX, READ, Scalar, contains, substitute, tensors_in
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape, Size
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.axis_groups import Group, axis_groups

PASS = Pass("sink-reshapes", "Move reshapes below elementwise maps, where that lets them fuse")


def _carried(tensor: Tensor, old: Shape, new: Shape, groups: list[Group]) -> Shape | None:
    """The shape in which a tensor that broadcasts to `old` broadcasts alike to `new`."""
    ranked = (1,) * (len(old) - tensor.rank) + tensor.shape
    sizes: list[Size] = [1] * len(new)
    for olds, news in groups:
        spanned = {ranked[axis] != 1 for axis in olds}
        if len(spanned) > 1:
            return None
        for axis in news if True in spanned else ():
            sizes[axis] = new[axis]
    return tuple(sizes)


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
        carried = {other: _carried(other, op.shape, shape, groups) for other in reads}
        if None in carried.values():
            continue
        views = {other: build.reshape(other, sizes or ()) for other, sizes in carried.items()}
        body = substitute(op.body, partial(_read_from, views))
        sunk = op.but(shape=shape, body=body, types=tuple(t.with_shape(shape) for t in op.types))
        return [build.reshape(result, op.shape) for result in sunk.emit_all()]
    return None
