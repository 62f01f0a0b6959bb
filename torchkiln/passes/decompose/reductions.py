"""Reductions across pixels, such as a channels-last group norm's, in one sweep along memory.

Each line of the image is reduced by itself, channel by channel. A small map combines the lines.
What is left is elementwise, so the next layer can compute it as it loads its input.
"""

from collections.abc import Sequence
from dataclasses import replace

from torchkiln.analysis.layout import locate
from torchkiln.dialect import Map, build
from torchkiln.dialect.scalar import (
    INDEX,
    LOOKUP,
    READ,
    REDUCE,
    Scalar,
    contains,
    read,
    substitute,
    tensors_in,
    walk,
)
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Size, estimate, largest_divisor, product
from torchkiln.ir.tensor import Tensor

PASS = Pass("split-reductions", "Take statistics across pixels line by line, along memory")

_LEAST_LINE, _MOST_LINE = 8, 256
# In elements. Where whole vectors of channels are kept, one map is only short of workers.
_LEAST_GROUPED, _LEAST_KEPT = 1 << 12, 1 << 18


def _estimate(size: Size) -> int:
    return estimate(size, current_program().sizes.examples)


def _pixel_axes(op: Map) -> list[int]:
    """Returns the reduced axes that lie outside one that is kept."""
    axes = [axis for axis, size in enumerate(op.shape) if size != 1]
    channels = max((axis for axis in axes if axis not in op.axes), default=0)
    return [axis for axis in axes if axis in op.axes and axis < channels]


def _in_lines(op: Map, axis: int) -> Map | None:
    """Returns the map with its one long axis of pixels split in two."""
    size = op.shape[axis]
    length = largest_divisor(size, _MOST_LINE, 4 * _LEAST_LINE)
    if length in (None, size) or contains(op.body, INDEX, LOOKUP):
        return None

    def split(shape: Sequence[Size]) -> tuple[Size, ...]:
        ranked = (1,) * (len(op.shape) - len(shape)) + tuple(shape)
        return build.replaced(
            ranked, axis, *((1, 1) if ranked[axis] == 1 else (size // length, length))
        )

    def change(node: Scalar) -> Scalar | None:
        if node.op != READ:
            return None
        return replace(node, detail=build.reshape(node.detail, split(node.detail.shape)))

    return op.but(
        shape=split(op.shape),
        axes=tuple(sorted({axis, *(x + (x >= axis) for x in op.axes)})),
        body=substitute(op.body, change),
        types=tuple(type.with_shape(split(type.shape)) for type in op.types),
    )


def _is_statistic(node: Scalar) -> bool:
    """Returns whether it follows from reductions alone."""
    leaves = walk([node], stop=lambda x: x.op == REDUCE)
    return contains([node], REDUCE) and not any(x.op in (READ, LOOKUP, INDEX) for x in leaves)


def _moment(node: Scalar) -> tuple[Scalar, Scalar, int]:
    """Matches Σ(x - centre)ⁿ, where the centre follows from Σx. Returns x, the centre and n."""
    (term,), power = node.operands, 1
    if term.op == "arith.mulf" and term.operands[0] is term.operands[1]:
        term, power = term.operands[0], 2
    if node.detail == "sum" and term.op == "arith.subf":
        x, centre = term.operands
        sums = [(y.detail, y.operands[0]) for y in walk([centre]) if y.op == REDUCE]
        if sums == [("sum", x)] and _is_statistic(centre) and not contains([x], REDUCE):
            return x, centre, power
    raise NoMatch("a reduction needs the result of another, and is no moment about the mean")


def _combined(op: Map, axis: int) -> tuple[tuple[Size, ...], dict[Scalar, Scalar]]:
    """Reduces each line. Returns the lines' shape, and each reduction as one over them."""
    length, partials = op.shape[axis], dict[object, Scalar]()
    nodes = [node for node in walk(op.body) if node.op == REDUCE]
    moments = {node: _moment(node) for node in nodes if contains(node.operands, REDUCE)}
    partials |= {node: node for node in nodes if node not in moments}
    for x, _, _ in moments.values():
        # About the line's own mean, so that nothing cancels.
        mean = partials.setdefault((x, 0), x.reduce("sum") / length)
        partials[x, 1] = (offset := x - mean).reduce("sum")
        partials[x, 2] = (offset * offset).reduce("sum")
    if len(partials) > Map.MOST_RESULTS:
        raise NoMatch("it has too many reductions")
    results = build.compute_all(op.shape, [], [*partials.values()], [axis], op.label)
    lines, combined = dict(zip(partials, map(read, results))), dict[Scalar, Scalar]()
    for node in nodes:
        if node not in moments:
            combined[node] = replace(node, operands=(lines[node],))
            continue
        x, centre, power = moments[node]
        gap = lines[x, 0] - _replacing([centre], combined)[0]
        first = lines[x, 1] + gap * length
        term = first if power == 1 else lines[x, 2] + gap * (first + lines[x, 1])
        combined[node] = term.reduce("sum")
    return results[0].shape, combined


def _replacing(roots: Sequence[Scalar], changes: dict[Scalar, Scalar]) -> list[Scalar]:
    new = dict(changes)
    for node in walk(roots, stop=changes.__contains__):
        new.setdefault(node, replace(node, operands=tuple(new.get(x, x) for x in node.operands)))
    return [new[root] for root in roots]


def _split(op: Map, axis: int) -> list[Tensor]:
    whole = [value for value, type in zip(op.body, op.types) if type.shape == op.shape]
    needed = [x for x in walk(whole, stop=_is_statistic) if _is_statistic(x)]
    wanted = list(dict.fromkeys([*needed, *(value for value in op.body if value not in whole)]))
    if len(wanted) > Map.MOST_RESULTS:
        raise NoMatch("it has too many statistics")
    shape, combined = _combined(op, axis)
    found = build.compute_all(shape, [], _replacing(wanted, combined), op.axes, op.label)
    results = dict(zip(wanted, found))
    if whole:
        # With a value for each channel, the last map can take whole vectors of them.
        channels = tuple(1 if x in _pixel_axes(op) else size for x, size in enumerate(op.shape))
        spread = [results[x] for x in needed]
        if needed and channels != op.reduced_shape:
            spread = build.compute_all(channels, [read(x) for x in spread], label=op.label)
        body = _replacing(whole, {x: read(tensor) for x, tensor in zip(needed, spread)})
        last = iter(build.compute_all(op.shape, body, label=op.label))
    return [next(last) if value in whole else results[value] for value in op.body]


@PASS.rewrite(Map)
def split(op: Map) -> list[Tensor] | None:
    axes = _pixel_axes(op)
    if not axes or 0 in op.shape or any(not type.dtype.is_float for type in op.types):
        return None
    last = max(axis for axis, size in enumerate(op.shape) if size != 1)
    count = _estimate(product(op.shape[axes[0] :]))
    reads = [x for x in tensors_in(op.body, READ) if x.shape == op.shape]
    is_along_memory = any(locate(x)[1].stride(last) == 1 for x in reads)
    if not is_along_memory or count < (_LEAST_GROUPED if last in op.axes else _LEAST_KEPT):
        return None
    lined = _in_lines(op, axes[0]) if len(axes) == 1 else None
    axis = axes[-1] + (lined is not None)
    is_one_line = len(axes) == 1 and lined is None
    if _estimate((lined or op).shape[axis]) < _LEAST_LINE or (is_one_line and last not in op.axes):
        return None
    results = _split(lined or op, axis)
    return [build.reshape(new, type.shape) for new, type in zip(results, op.types)]
