"""Channels-last layout, by sinking each transpose past its readers until it meets its inverse.

Convolutions and pools are converted with a transpose on either side. After this pass a network
transposes once at each end.
"""

from dataclasses import replace

from torchkiln.analysis.axis_groups import axis_groups
from torchkiln.dialect import BatchNorm, Concat, Map, Reshape, Slice, Transpose, build, producer
from torchkiln.dialect.base import Ints
from torchkiln.dialect.scalar import INDEX, LOOKUP, READ, Scalar, contains, substitute, tensors_in
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape
from torchkiln.ir.tensor import Tensor

PASS = Pass("channels-last", "Sink transposes through other ops, so that opposite ones cancel")


def _sinkable(tensor: Tensor) -> Transpose | None:
    """Returns a transpose that moves the innermost axis. Any other is free to read through."""
    moved = producer(tensor, Transpose)
    return moved if moved and moved.order[-1] != tensor.rank - 1 else None


def _before(shape: Shape, order: Ints) -> Shape:
    return tuple(shape[axis] for axis in build.inverse(order))


def _undo(tensor: Tensor, order: Ints) -> Tensor:
    source = producer(tensor, Map)
    if source and _only_widens(source) and len(tensor.readers) == 1:
        (value,) = substitute(
            source.body,
            lambda x: replace(x, detail=_undo(x.detail, order)) if x.op == READ else None,
        )
        ranked = (1,) * (len(order) - tensor.rank) + tensor.shape
        return build.compute(
            _before(ranked, order), value.reinterpreted(tensor.dtype), source.label
        )
    return build.transpose(build.with_rank(tensor, len(order)), build.inverse(order))


def _only_widens(op: Map) -> bool:
    """Returns whether a map is a cast or a dequantize, whose input is the cheaper one to
    transpose.
    """
    reads = tensors_in(op.body, READ)
    plain = (
        len(op.types) == len(reads) == 1 and not op.axes and not contains(op.body, INDEX, LOOKUP)
    )
    return plain and reads[0].dtype.bytes < op.type.dtype.bytes


@PASS.rewrite(Transpose)
def cancel(op: Transpose) -> Tensor | None:
    return build.transpose(op.input, op.order) if producer(op.input, Transpose) else None


@PASS.rewrite(BatchNorm)
def through_batch_norm(op: BatchNorm) -> Tensor | None:
    if not (moved := _sinkable(op.input)):
        return None
    sunk = op.but(input=moved.input, axis=moved.order[op.axis], types=(moved.input.type,))
    return build.transpose(sunk.emit(), moved.order)


@PASS.rewrite(Slice)
def through_slice(op: Slice) -> Tensor | None:
    if not (moved := _sinkable(op.input)):
        return None
    sliced = build.narrow(
        moved.input, moved.order[op.axis], op.start, op.type.shape[op.axis], op.step
    )
    return build.transpose(sliced, moved.order)


@PASS.rewrite(Concat)
def through_concat(op: Concat) -> Tensor | None:
    if not (moved := next(filter(None, map(_sinkable, op.inputs)), None)):
        return None
    pieces = [_undo(piece, moved.order) for piece in op.inputs]
    return build.transpose(build.concat(pieces, moved.order[op.axis]), moved.order)


@PASS.rewrite(Reshape)
def through_reshape(op: Reshape) -> Tensor | None:
    if producer(op.input, Reshape):
        return build.reshape(op.input, op.type.shape)
    moved, shape = _sinkable(op.input), op.type.shape
    if not moved or (groups := axis_groups(op.input.shape, shape)) is None:
        return None
    stored = [axis for axis, size in enumerate(moved.input.shape) if size != 1]
    runs = [([stored.index(moved.order[axis]) for axis in olds], news) for olds, news in groups]
    if any(max(run) - min(run) >= len(run) for run, _ in runs):
        return None  # It merges axes that are not neighbours in memory.
    # A channel shuffle merges neighbours in another order, which they are given first.
    order = list(range(moved.input.rank))
    for run, _ in runs:
        for place, axis in zip(sorted(run), run):
            order[stored[place]] = stored[axis]
    if order != sorted(order) and len(runs) == 1:
        return None
    source = build.transpose(moved.input, order)
    sequence = [axis for _, news in sorted(runs) for axis in news]
    units = [axis for axis, size in enumerate(shape) if size == 1]
    if sequence == sorted(sequence):
        return build.reshape(source, shape) if source == moved.input else None
    sequence = units + sequence
    reshaped = build.reshape(source, (shape[axis] for axis in sequence))
    return build.transpose(reshaped, build.inverse(sequence))


@PASS.rewrite(Map)
def through_map(op: Map) -> list[Tensor] | None:
    rank = len(op.shape)
    whole = [tensor for tensor in tensors_in(op.body, READ) if tensor.shape == op.shape]
    looked_up = [tensor for tensor in tensors_in(op.body, LOOKUP) if tensor.rank == rank]
    if op.stored or not (moved := next(filter(None, map(_sinkable, whole + looked_up)), None)):
        return None
    order = moved.order

    def permute(node: Scalar) -> Scalar | None:
        if node.op == READ:
            return replace(node, detail=_undo(node.detail, order))
        if node.op == INDEX:
            return replace(node, detail=order[node.detail] - rank)
        if node.op == LOOKUP and (table := producer(node.detail, Transpose)):
            at = tuple(node.operands[axis] for axis in build.inverse(table.order))
            return replace(node, operands=at, detail=table.input)
        return None

    sunk = op.but(
        shape=_before(op.shape, order),
        axes=tuple(sorted(order[axis] for axis in op.axes)),
        body=substitute(op.body, permute),
        types=tuple(type.with_shape(_before(type.shape, order)) for type in op.types),
    )
    return [build.transpose(result, order) for result in sunk.emit_all()]
