"""Fusing one `kiln.map` into another, by putting its formula in place of the read of its result."""

from torchkiln.common.dtypes import I8, U8
from torchkiln.common.gpus import MOST_BUFFERS
from torchkiln.dialect import Map, build, producer
from torchkiln.dialect.scalar import (
    CHEAP,
    INDEX,
    LOOKUP,
    READ,
    Scalar,
    contains,
    cost_of,
    lookup,
    number,
    select,
    size,
    substitute,
    tensors_in,
    walk,
)
from torchkiln.ir.rewrite import Pass, replace_uses
from torchkiln.ir.tensor import Tensor

# Elementwise chains fuse first, so that they can become epilogues. What is left then joins the
# reductions around it.
ELEMENTWISE = Pass("fuse-elementwise", "Fuse chains of elementwise maps")
REDUCTIONS = Pass("fuse-reductions", "Fuse maps with the reductions and lookups around them")

_LARGEST_FORMULA = 400
_MOST_TENSORS = 12  # GPUs allow a dispatch few bindings.


def _repeat_budget(source: Map) -> int:
    """Returns how often a map may be recomputed.

    A cast or a mask is cheaper to repeat than to store.
    """
    if not contains(source.body, READ):
        return CHEAP
    is_8_bit = all(tensor.dtype in (I8, U8) for tensor in tensors_in(source.body))
    return 4 if is_8_bit and source.type.dtype.is_float else 1


def _inline(consumer: Map, source: Map) -> Map:
    values = dict(zip(source.results, source.body))
    body = substitute(consumer.body, lambda n: values.get(n.detail) if n.op == READ else None)
    # The name of a reduction says more than that of a neighbour.
    named = source.label != "elementwise" and (
        consumer.label == "elementwise" or (source.axes and not consumer.axes)
    )
    return consumer.but(body=body, label=source.label if named else consumer.label)


def _is_small(op: Map) -> bool:
    tensors, results = len(tensors_in(op.body)), len(op.types)
    has_few_buffers = tensors <= _MOST_TENSORS and tensors + results <= MOST_BUFFERS
    fits = has_few_buffers and results <= Map.MOST_RESULTS
    return fits and len(list(walk(op.body))) <= _LARGEST_FORMULA


def _others(source: Map, absorbed: set[object]) -> list[tuple[int, object]]:
    """Returns each use of a result of `source` outside the ops that are being fused."""
    pairs = ((i, reader) for i, result in enumerate(source.results) for reader in result.readers)
    return [(i, reader) for i, reader in pairs if reader not in absorbed]


class _Fusion:
    """A consumer that takes in its producers one by one."""

    def __init__(self, consumer: Map) -> None:
        self.op, self._origin = consumer, consumer.origin
        self._replaced = consumer.results
        self._absorbed = {consumer.origin}

    def take_in_all(self, reductions: bool) -> list[Tensor] | None:
        start = self.op
        while self._take_in_one(reductions):
            pass
        if self.op is start:
            return None
        news = self.op.emit_all()
        for old, new in list(zip(self._replaced, news))[len(start.types) :]:
            replace_uses(old, new)
        return news

    def _take_in_one(self, reductions: bool) -> bool:
        looked_up = tensors_in(self.op.body, LOOKUP)
        for tensor in tensors_in(self.op.body):
            source = producer(tensor, Map)
            if (
                source is None
                or source.stored
                or ((source.axes or self.op.axes) and not reductions)
            ):
                continue
            if not set(source.results) & set(looked_up):
                taken = self._take_in_read(source, reductions)
            else:
                taken = reductions and self._take_in_lookup(source)
            if taken:
                return True
        return False

    def _take_in_read(self, source: Map, may_keep: bool) -> bool:
        op, cost = self.op, cost_of(source.body)
        fused = _inline(op, source)
        if source.axes:
            fits = op.shape == source.shape and op.axes in ((), source.axes)
            if not fits and (op.axes or op.shape != source.reduced_shape):
                return False
            fused = fused.but(shape=source.shape, axes=source.axes)
        ranked = (1,) * (len(op.shape) - len(source.shape)) + source.shape
        once_each = bool(source.axes) or ranked in (op.shape, op.reduced_shape)
        if not (once_each or cost <= CHEAP // 2) or not _is_small(fused):
            return False
        repeatable = cost <= _repeat_budget(source) and len(tensors_in(source.body)) <= 1
        others = _others(source, self._absorbed)
        if others and not (may_keep and repeatable):
            later = all(self._origin.is_before_in_block(reader) for _, reader in others)
            if not (may_keep and later and source.shape == fused.shape):
                return False
            kept = sorted({position for position, _ in others})
            fused = fused.but(
                body=fused.body + tuple(source.body[i] for i in kept),
                types=fused.types + tuple(source.types[i] for i in kept),
            )
            if not _is_small(fused):
                return False
            self._replaced += [source.results[i] for i in kept]
        if not others or not repeatable:
            self._absorbed.add(source.origin)
        self.op = fused
        return True

    def _take_in_lookup(self, source: Map) -> bool:
        if source.axes or cost_of(source.body) > CHEAP or _others(source, self._absorbed):
            return False
        values = dict(zip(source.results, source.body))

        def change(node: Scalar) -> Scalar | None:
            if node.op != LOOKUP or node.detail not in values:
                return None
            value = _at(values[node.detail], node.operands)
            return select(build.inside(node.operands, source.shape), value, number(0, value.dtype))

        fused = _inline(self.op.but(body=substitute(self.op.body, change)), source)
        if not _is_small(fused):
            return False
        self.op = fused
        self._absorbed.add(source.origin)
        return True


def _at(value: Scalar, position: tuple[Scalar, ...]) -> Scalar:
    """Returns an elementwise formula at another position."""

    def move(node: Scalar) -> Scalar | None:
        if node.op == READ:
            pairs = zip(node.detail.shape, position[len(position) - node.detail.rank :])
            return lookup(node.detail, [size(0) if extent == 1 else at for extent, at in pairs])
        return position[node.detail] if node.op == INDEX else None

    return substitute([value], move)[0]


@ELEMENTWISE.rewrite(Map)
def fuse_elementwise(op: Map) -> list[Tensor] | None:
    return _Fusion(op).take_in_all(reductions=False)


@REDUCTIONS.rewrite(Map)
def fuse_reductions(op: Map) -> list[Tensor] | None:
    return _Fusion(op).take_in_all(reductions=True)
