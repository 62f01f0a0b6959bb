"""Operators that read at computed positions. An index that eager rejects fails the call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BOOL, I64, U8
from torchkiln.common.errors import KilnError
from torchkiln.dialect import Reshape, build, producer, scalar
from torchkiln.dialect.scalar import Operand, Scalar, indices, lookup, read, select
from torchkiln.ir.constants import array_of
from torchkiln.ir.locations import current_line
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.sizes import Shape, Size, ceil_div, product
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import Computed
from torchkiln.ir.unbacked import new_size
from torchkiln.passes.torch_to_kiln import views
from torchkiln.passes.torch_to_kiln.arguments import Number, axes_of, axis_of, element, store
from torchkiln.passes.torch_to_kiln.compaction import coordinates, flat, picked

PASS = Pass(
    "convert-gathers", "Turn indexing, padding and flips into kiln.map with checked lookups"
)


def checked(index: Tensor, length: Size, what: str, *, wraps: bool = False) -> Scalar:
    """Returns the index at this position. With `wraps`, a negative one counts from the end."""
    value, low = read(index).to(I64), -length if wraps else 0
    bounds = f": it must be from {low} to {length - 1}" if isinstance(length, int) else ""
    message = f"an index of {what}{current_line()} is out of range{bounds}"
    known = array_of(index)
    if known is None or not isinstance(length, int):
        # Each layer of a model may use the same index, and one check serves them all.
        rewriter, source = current_program().rewriter, index
        while view := producer(source, Reshape):
            source = view.input
        if (key := ("checked", rewriter.block, source, low, length)) not in rewriter.memo:
            rewriter.memo[key] = None
            build.check(index.shape, (value < low) | (value >= length), message)
    elif np.any((known < low) | (known >= length)):
        raise KilnError(message + ".")
    return select(value < 0, value + length, value) if wraps else value


def as_tensor(number: Number) -> Tensor:
    return build.compute((), element(number, I64))


def _take(x: Tensor, axis: int, index: Tensor, what: str, wraps: bool = False) -> Tensor:
    shape = build.replaced(x.shape, axis, *index.shape)
    at = indices(shape)
    chosen = checked(build.along(index, axis, len(shape)), x.shape[axis], what, wraps=wraps)
    return build.compute(shape, lookup(x, [*at[:axis], chosen, *at[axis + index.rank :]]), what)


@PASS.rewrite("aten.embedding")
def embedding(_result: Tensor, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _take(table, 0, index, "embedding")


@PASS.rewrite("kiln.widening_embedding")
def widening_embedding(result: Tensor, table: Tensor, index: Tensor) -> Tensor:
    return build.convert(_take(table, 0, index, "embedding"), result.dtype)


@PASS.rewrite("aten.index_select")
def index_select(result: Tensor, x: Tensor, axis: int, index: Tensor) -> Tensor:
    taken = _take(build.with_rank(x, max(x.rank, 1)), axis_of(axis, x.rank), index, "index_select")
    return build.reshape(taken, result.shape)


@PASS.rewrite("aten.select.int", after=views.select)
def select_item(_result: Tensor, x: Tensor, axis: int, index: Computed) -> Tensor:
    return _take(x, axis % x.rank, as_tensor(index), "a subscript", wraps=True)


def window_start(start: Number | None, count: Size, length: Size, step: int = 1) -> Scalar:
    """Returns where a slice begins, when that comes from a tensor.

    It must hold all `count` elements.
    """
    first = views.clamped(start, 0, length)
    message = f"a slice{current_line()} runs past the end of its tensor"
    build.check((), (first + (count - 1) * step >= length) & (scalar.size(count) > 0), message)
    return first


@PASS.rewrite("aten.slice.Tensor", after=views.slice_)
def slice_at_item(result: Tensor, x: Tensor, axis: int, start: Any, _end: Any, step: Any) -> Tensor:
    if not isinstance(step, int):
        raise NoMatch("its step is computed at run time")
    at = indices(result.shape)
    at[axis] = at[axis] * step + window_start(start, result.shape[axis], x.shape[axis], step)
    return store(result, lookup(x, at), "slice")


@PASS.rewrite("aten.gather")
def gather(result: Tensor, x: Tensor, axis: int, index: Tensor, *_: Any) -> Tensor:
    x, index = (build.with_rank(tensor, max(tensor.rank, 1)) for tensor in (x, index))
    at = indices(index.shape)
    at[axis] = checked(index, x.shape[axis], "gather")
    return build.reshape(build.compute(index.shape, lookup(x, at), "gather"), result.shape)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def without_masks(
    x: Tensor, subscripts: Sequence[Tensor | None], selected: Shape
) -> Sequence[Tensor | None]:
    """Replaces each mask by the coordinates that it picks.

    `selected` broadcasts to `x[subscripts]`.
    """
    if not any(map(_is_mask, subscripts)):
        return subscripts
    spans = [index.rank if index and _is_mask(index) else 1 for index in subscripts]
    owners = [index for index, span in zip(subscripts, spans) for _ in range(span)]
    axes = [axis for axis, index in enumerate(owners) if index]
    after = x.rank - len(axes) - (axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0)
    lengths = [*selected[::-1][after : after + 1]]
    lengths += [
        index.shape[-1] for index in subscripts if index and index.rank and not _is_mask(index)
    ]
    count = next((size for size in lengths if size != 1), None)
    count = new_size(f"the number that the mask{current_line()} picks") if count is None else count
    spelled: list[Tensor | None] = []
    for index in subscripts:
        if index is None or not _is_mask(index):
            spelled.append(index)
            continue
        mask = build.reshape(index, x.shape[len(spelled) :][: index.rank])
        at = coordinates(read(picked(mask, count)), mask.shape)
        spelled += [build.compute((count,), coordinate) for coordinate in at]
    return spelled


def subscript(x: Tensor, subscripts: Sequence[Tensor | None]) -> tuple[Shape, list[Scalar]]:
    """Returns the shape of `x[subscripts]`, and where in `x` each of its elements is."""
    chosen = {axis: index for axis, index in enumerate(subscripts) if index is not None}
    block = build.broadcast_shapes(*(index.shape for index in chosen.values()))
    others = [axis for axis in range(x.rank) if axis not in chosen]
    # The indexed axes stay in place if they are neighbours, and come first if not.
    first = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0
    sizes = [x.shape[axis] for axis in others]
    shape = (*sizes[:first], *block, *sizes[first:])
    at = indices(shape)
    positions = dict(zip(others, at[:first] + at[first + len(block) :]))
    for axis, index in chosen.items():
        aligned = build.along(build.with_rank(index, len(block)), first, len(shape))
        positions[axis] = checked(aligned, x.shape[axis], "a subscript", wraps=True)
    return shape, [positions[axis] for axis in range(x.rank)]


@PASS.rewrite("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index_(result: Tensor, x: Tensor, subscripts: Sequence[Tensor | None]) -> Tensor:
    shape, at = subscript(x, without_masks(x, subscripts, result.shape))
    return build.compute(shape, lookup(x, at), "index")


@PASS.rewrite("aten.flip", "prims.rev")
def flip(result: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    at = indices(x.shape)
    for axis in axes_of(axes, x.rank) if axes else ():
        at[axis] = at[axis].like(x.shape[axis] - 1) - at[axis]
    return store(result, lookup(x, at), "flip")


@PASS.rewrite("aten.constant_pad_nd")
def pad(result: Tensor, x: Tensor, amounts: Sequence[Size], fill: Number) -> Tensor:
    if all(amount == 0 for amount in amounts):
        return x
    at = indices(result.shape)
    for axis, before in zip(reversed(range(x.rank)), amounts[::2]):
        at[axis] -= before
    return store(result, build.lookup_or(x, at, element(fill, x.dtype)), "pad")


@PASS.rewrite("aten.diagonal")
def diagonal(result: Tensor, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    *rest, along = indices(result.shape)
    moved = {first % x.rank: along + max(-offset, 0), second % x.rank: along + max(offset, 0)}
    at = [moved[axis] if axis in moved else rest.pop(0) for axis in range(x.rank)]
    return store(result, lookup(x, at), "diagonal")


@PASS.rewrite("aten.unfold", "aten.unfold_copy")
def unfold(result: Tensor, x: Tensor, axis: int, _size: int, step: int) -> Tensor:
    *at, within = indices(result.shape)
    if at:
        at[axis] = at[axis] * step + within
    return store(result, lookup(x, at), "unfold")


@PASS.rewrite("aten.unfold_backward")
def overlap_add(result: Tensor, x: Tensor, _shape: Any, axis: int, size: Size, step: int) -> Tensor:
    """Converts `unfold_backward`: each element sums the few windows that hold it."""
    if not result.rank:
        return build.reshape(x, ())
    axis = axis_of(axis, result.rank)
    count = ceil_div(result.shape[axis], step)
    x = build.broadcast(x, (*build.replaced(result.shape, axis, x.shape[axis]), size))
    at = indices(shape := build.replaced(result.shape, axis, count, ceil_div(size, step), step))
    window, back, within = at[axis : axis + 3]
    term = lookup(x, [*at[:axis], window - back, *at[axis + 3 :], back * step + within])
    total = term.widened().reduce("sum").to(result.dtype)
    (sums,) = build.compute_all(shape, [], [total], [axis + 1], "overlap")
    sums = build.reshape(sums, build.replaced(result.shape, axis, count * step))
    return store(result, lookup(sums, indices(result.shape)), "overlap")


def strided(shape: Shape, strides: Sequence[Size], start: Operand) -> Scalar:
    offsets = (at * stride for at, stride in zip(indices(shape), strides))
    return sum(offsets, scalar.size(0) + start)


@PASS.rewrite("aten.as_strided", "aten.as_strided_copy", "prims.as_strided")
def as_strided(result: Tensor, x: Tensor, _shape: Any, strides: Any, start: Size | None) -> Tensor:
    """Converts `as_strided`.

    The front end has made sure that `x` is the whole of its storage, in order.
    """
    return store(result, lookup(flat(x), [strided(result.shape, strides, start or 0)]), "restride")


@PASS.rewrite("kiln.resize", "aten.resize")
def resize(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    shape = (product(result.shape),)
    return build.reshape(
        build.compute(shape, lookup(flat(x), indices(shape)), "resize"), result.shape
    )
