"""Operators that write at computed positions."""

from collections.abc import Sequence
from typing import Any

from torchkiln.common.dtypes import BOOL, I64, U8
from torchkiln.dialect import Map, Scatter, build, producer, scalar
from torchkiln.dialect.scalar import INDEX, Scalar, indices, lookup, read, select
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape, Size, product
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import Computed
from torchkiln.passes.torch_to_kiln.arguments import Argument, axis_of, element, store, wrap_index
from torchkiln.passes.torch_to_kiln.compaction import flat
from torchkiln.passes.torch_to_kiln.gathers import (
    as_tensor,
    checked,
    strided,
    subscript,
    window_start,
    without_masks,
)
from torchkiln.passes.torch_to_kiln.scans import running
from torchkiln.passes.torch_to_kiln.views import slice_start

PASS = Pass("convert-scatters", "Turn indexed writes into kiln.scatter, with checked indices")

_KINDS = {"sum": "sum", "add": "sum", "mean": "sum", "amax": "max", "amin": "min"}
_KINDS |= {"prod": "product", "multiply": "product"}


def scatter_at(
    x: Tensor,
    at: Sequence[Scalar],
    updates: Tensor,
    kind: str,
    *,
    distinct: bool = False,
    grouped: bool = False,
) -> Tensor:
    """Returns `x` with each of `updates` at its position `at`, which is a formula over their
    shape.
    """
    shape: Shape = updates.shape
    # Trailing axes that are written whole make rows of contiguous elements.
    whole = 0
    while whole < min(len(shape), x.rank) and shape[-1 - whole] == x.shape[-1 - whole]:
        index, others = at[-1 - whole], at[: len(at) - 1 - whole]
        if (index.op, index.detail) != (INDEX, -1 - whole) or _varies(others, -1 - whole):
            break
        whole += 1
    leading = x.shape[: x.rank - whole]
    row = select(build.inside(at, leading), build.ravel(at, leading), -1)
    row_shape = shape[: len(shape) - whole] + (1,) * whole
    count, width = product(row_shape), product(x.shape[len(leading) :])
    destination = build.reshape(x, (product(leading), width))
    scattered = Scatter(
        destination=destination,
        rows=build.reshape(build.compute(row_shape, row, "scatter rows"), (count,)),
        updates=build.reshape(updates, (count, width)),
        kind=kind,
        distinct=distinct,
        grouped=grouped and len(leading) == 1,
        types=(destination.type,),
    )
    return build.reshape(scattered.emit(), x.shape)


def _varies(formula: Sequence[Scalar], axis: int) -> bool:
    def spans(node: Scalar) -> bool:
        if node.op == scalar.READ:
            return node.detail.rank >= -axis and node.detail.shape[axis] != 1
        return (node.op, node.detail) == (INDEX, axis)

    return any(map(spans, scalar.walk(formula)))


def _is_distinct(index: Tensor, size: Size) -> bool:
    """Returns whether positions along an axis of this size differ, even if negative ones wrap."""
    if index.dtype is not I64 or index.rank != 1:
        return False
    return index.shape == (1,) or (
        _counts_up(read(index)) and range_of(size - index.shape[0]).low >= 0
    )


def _counts_up(node: Scalar) -> bool:
    """Returns whether it is an `arange` by steps of one, as a cache's positions are."""
    if node.op == "arith.addi":
        varying = [x for x in node.operands if _varies([x], -1)]
        return len(varying) == 1 and _counts_up(varying[0])
    if node.op == scalar.READ and (source := producer(node.detail, Map)):
        return not source.axes and _counts_up(source.body[node.detail.position])
    return (node.op, node.detail) == (INDEX, -1)


def _spread(values: Argument, x: Tensor, shape: Shape) -> Tensor:
    if isinstance(values, Tensor) and values.rank > len(shape):
        values = build.reshape(values, values.shape[values.rank - len(shape) :])
    return build.compute(shape, element(values, x.dtype))


@PASS.rewrite("aten.index_put", "aten._unsafe_index_put")
def index_put(
    result: Tensor, x: Tensor, subscripts: Sequence[Tensor | None], values: Tensor, adds: bool
) -> Tensor:
    chosen = [(axis, index) for axis, index in enumerate(subscripts) if index is not None]
    if len(chosen) == 1 and chosen[0][1].dtype in (BOOL, U8):
        axis, mask = chosen[0]
        selected = values.shape[: max(values.rank - (x.rank - axis - mask.rank), 0)]
        if product(selected) == 1:  # Then no size depends on the mask.
            value = element(build.reshape(values, values.shape[len(selected) :]), x.dtype)
            value = (read(x).widened() + value.widened()).to(x.dtype) if adds else value
            is_picked = element(build.along(mask, axis, x.rank), BOOL)
            return store(result, select(is_picked, value, read(x)))
    shape, at = subscript(x, without_masks(x, subscripts, values.shape))
    distinct = len(chosen) == 1 and _is_distinct(chosen[0][1], x.shape[chosen[0][0]])
    return scatter_at(
        x, at, _spread(values, x, shape), "sum" if adds else "replace", distinct=distinct
    )


@PASS.rewrite("aten.index_copy")
def index_copy(result: Tensor, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    x, index = (build.with_rank(tensor, max(tensor.rank, 1)) for tensor in (x, index))
    axis %= x.rank
    source = build.reshape(source, build.replaced(x.shape, axis, *index.shape))
    at = indices(source.shape)
    at[axis] = checked(build.along(index, axis, x.rank), x.shape[axis], "index_copy")
    distinct = _is_distinct(index, x.shape[axis])
    return build.reshape(scatter_at(x, at, source, "replace", distinct=distinct), result.shape)


def _scatter(x: Tensor, axis: int, index: Tensor, source: Argument, kind: str) -> Tensor:
    if 0 in index.shape:
        return x
    target, index = (build.with_rank(tensor, max(tensor.rank, 1)) for tensor in (x, index))
    if isinstance(source, Tensor):
        source = build.with_rank(source, index.rank)
        for dimension, size in enumerate(index.shape):
            source = build.narrow(source, dimension, 0, size)
    at = indices(index.shape)
    at[axis] = checked(index, target.shape[axis], "scatter")
    return build.reshape(scatter_at(target, at, _spread(source, x, index.shape), kind), x.shape)


@PASS.rewrite(*(f"aten.scatter.{name}" for name in ("src", "value", "reduce", "value_reduce")))
def scatter(
    _result: Tensor, x: Tensor, axis: int, index: Tensor, source: Argument, reduction: str = ""
) -> Tensor:
    return _scatter(x, axis, index, source, _KINDS.get(reduction, "replace"))


@PASS.rewrite("aten.scatter_add")
def scatter_add(_result: Tensor, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, axis, index, source, "sum")


@PASS.rewrite("aten.scatter_reduce.two")
def scatter_reduce(
    result: Tensor, x: Tensor, axis: int, index: Tensor, source: Tensor, name: str, keeps: bool
) -> Tensor:
    kind = _KINDS[name]
    if not keeps:
        x = _scatter(x, axis, index, scalar.identity_of(kind, x.dtype), "replace")
    total = _scatter(x, axis, index, source, kind)
    if name != "mean":
        return total
    counts = _scatter(build.compute(x.shape, scalar.size(int(keeps))), axis, index, 1, "sum")
    value = read(total).widened()
    count = read(counts).max(1).to(value.dtype)
    return store(result, value / count if value.dtype.is_float else value // count)


@PASS.rewrite("aten.index_reduce")
def index_reduce(
    result: Tensor, x: Tensor, axis: int, index: Tensor, source: Tensor, *how: Any
) -> Tensor:
    source = build.with_rank(source, max(source.rank, 1))
    spread = build.broadcast(
        build.along(build.with_rank(index, 1), axis % source.rank, source.rank), source.shape
    )
    return scatter_reduce(result, x, axis, spread, source, *how)


@PASS.rewrite("aten.put")
def put(result: Tensor, x: Tensor, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    x, index, source = (build.reshape(tensor, [tensor.type.count]) for tensor in (x, index, source))
    return build.reshape(index_put(x, x, [index], source, adds), result.shape)


@PASS.rewrite("aten.slice_scatter")
def slice_scatter(
    result: Tensor, x: Tensor, source: Tensor, axis: int, start: Any, _end: Any, step: int
) -> Tensor:
    axis, count = axis_of(axis, x.rank), source.shape[axis]
    if count == x.shape[axis]:
        return build.convert(source, x.dtype)
    if isinstance(start, Computed):
        at = indices(source.shape)
        at[axis] = at[axis] * step + window_start(start, count, x.shape[axis], step)
        return scatter_at(x, at, build.convert(source, x.dtype), "replace")
    at = indices(x.shape)
    offset = at[axis] - slice_start(start, x.shape[axis], count, step)
    at[axis] = offset / step
    written = (offset >= 0) & (at[axis] < count)
    written = written if step == 1 else written & (offset % step).equals(0)
    return store(result, select(written, lookup(source, at).to(x.dtype), read(x)), "slice_scatter")


@PASS.rewrite("aten.select_scatter")
def select_scatter(result: Tensor, x: Tensor, source: Tensor, axis: int, index: Any) -> Tensor:
    if isinstance(index, Computed):
        subscripts = [*[None] * (axis % x.rank), as_tensor(index)]
        return index_put(result, x, subscripts, source, False)
    start: Size = wrap_index(index, x.shape[axis])
    source = build.reshape(source, build.replaced(x.shape, axis, 1))
    return slice_scatter(result, x, source, axis, start, None, 1)


@PASS.rewrite("aten.masked_scatter")
def masked_scatter(result: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    count = result.type.count
    flags = build.reshape(build.broadcast(mask, result.shape), (count,))
    counts = build.reshape(running("sum", build.convert(flags, I64), 0), result.shape)
    rank, chosen = read(counts) - 1, read(mask)
    supply = source.type.count
    build.check(result.shape, chosen & (rank >= supply), "masked_scatter has too few elements")
    return store(result, select(chosen, lookup(build.reshape(source, (supply,)), [rank]), read(x)))


@PASS.rewrite("aten.diagonal_scatter")
def diagonal_scatter(
    result: Tensor, x: Tensor, source: Tensor, offset: int, first: int, second: int
) -> Tensor:
    at = indices(x.shape)
    rest = [index for axis, index in enumerate(at) if axis not in (first % x.rank, second % x.rank)]
    value = lookup(source, [*rest, at[first] if offset >= 0 else at[second]]).to(x.dtype)
    return store(result, select((at[second] - at[first]).equals(offset), value, read(x)))


@PASS.rewrite("aten.as_strided_scatter")
def as_strided_scatter(
    result: Tensor, x: Tensor, source: Tensor, _shape: Any, strides: Any, start: Size | None
) -> Tensor:
    """Converts the op.

    The front end has made sure that `x` is the whole of its storage, in order.
    """
    place = strided(source.shape, strides, start or 0)
    written = scatter_at(flat(x), [place], build.convert(source, x.dtype), "replace")
    return build.reshape(written, result.shape)
