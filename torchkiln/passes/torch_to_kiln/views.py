"""Operators that rearrange elements in a regular way."""

from collections.abc import Sequence
from typing import Any

from torchkiln.common.dtypes import I64
from torchkiln.dialect import build, scalar
from torchkiln.dialect.scalar import Scalar
from torchkiln.dialect.unbacked import require, settle
from torchkiln.ir.index import MOST_IN_32_BITS
from torchkiln.ir.locations import current_line
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size, larger, smaller
from torchkiln.ir.tensor import Tensor, results_of
from torchkiln.ir.torch_ops import Computed, called
from torchkiln.ir.unbacked import MOST_TERMS, depends_on_values, is_awaited, new_size
from torchkiln.passes.torch_to_kiln.arguments import Number, axes_of, axis_of, element, wrap_index

PASS = Pass("convert-views", "Turn reshapes, transposes, slices and concatenation into kiln ops")


@PASS.rewrite(
    *(
        f"aten.{name}"
        for name in ["alias", "clone", "detach", "lift_fresh_copy", "view", "_unsafe_view"]
    ),
    "aten.unsqueeze",
    *(
        f"prims.{name}"
        for name in ["collapse_view", "copy_strided", "split_dim", "squeeze", "view_of"]
    ),
)
def reshape(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    return build.reshape(x, result.shape)


@PASS.rewrite("aten.squeeze", "aten.squeeze.dim", "aten.squeeze.dims")
def squeeze(result: Tensor, x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    for size in (x.shape[axis] for axis in (axes_of(axes, x.rank) if axes != [] else ())):
        if depends_on_values(size):
            message = f"squeeze{current_line()} would drop an axis whose size depends on values"
            require(scalar.size(size).compare("ne", 1), f"{message}. Name the axis to drop")
    return build.reshape(x, result.shape)


@PASS.rewrite("aten.permute", "prims.transpose")
def permute(_result: Tensor, x: Tensor, order: Sequence[int]) -> Tensor:
    return build.transpose(x, (axis % x.rank for axis in order))


@PASS.rewrite("aten.expand")
def expand(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    return build.broadcast(x, result.shape)


@PASS.rewrite("prims.broadcast_in_dim")
def broadcast_in_dim(result: Tensor, x: Tensor, _shape: Any, axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape))
    aligned = build.reshape(x, (sizes.get(axis, 1) for axis in range(result.rank)))
    return build.broadcast(aligned, result.shape)


@PASS.rewrite("aten.repeat")
def repeat(result: Tensor, x: Tensor, counts: Sequence[Size]) -> Tensor:
    sizes = build.with_rank(x, result.rank).shape
    spaced = build.reshape(x, (part for size in sizes for part in (1, size)))
    tiled = build.broadcast(spaced, (part for pair in zip(counts, sizes) for part in pair))
    return build.reshape(tiled, result.shape)


def slice_start(start: Size | None, length: Size, count: Size, step: int) -> Size:
    """Returns where a slice of `count` elements begins, once Python's clamping is done."""
    start = wrap_index(start or 0, length)
    start = max(start, 0) if isinstance(start, int) else start
    slack = length - start - (count - 1) * step - 1
    if isinstance(slack, int) and slack >= 0 and isinstance(count, int) and count > 0:
        return start
    return start if start == 0 else smaller(larger(start, 0), length)


def clamped(bound: Number | None, default: Size, length: Size) -> Scalar:
    """Returns a slice's start or end, as Python takes it."""
    value = element(default if bound is None else bound, I64)
    return scalar.select(value < 0, value + length, value).max(0).min(length)


@PASS.rewrite("aten.slice.Tensor")
def slice_(result: Tensor, x: Tensor, axis: int, start: Any, end: Any, step: Any) -> Tensor | None:
    count, length = result.shape[axis], x.shape[axis]
    if is_awaited(count):
        span = (clamped(end, length, length) - clamped(start, 0, length)).max(0)
        stride = element(step, I64).max(1)
        settle(count, (span + stride - 1) / stride, most=length)
    step = 1 if count == 1 else step
    if isinstance(start, Computed) or not isinstance(step, int) or step > MOST_IN_32_BITS:
        return None
    return build.narrow(x, axis, slice_start(start, x.shape[axis], count, step), count, step)


@PASS.rewrite("aten.select.int")
def select(result: Tensor, x: Tensor, axis: int, index: Size) -> Tensor | None:
    if isinstance(index, Computed):
        return None
    return build.reshape(build.narrow(x, axis, wrap_index(index, x.shape[axis]), 1), result.shape)


@PASS.rewrite("aten.split_with_sizes")
def split(_list: Tensor, *_: Any) -> None:
    """Leaves the op alone, since it is converted where its list is unpacked."""


@PASS.rewrite("prim.ListUnpack")
def unpack(first: Tensor, pieces: Tensor) -> list[Tensor] | None:
    if not (call := called(pieces, "aten.split_with_sizes")):
        return None
    x, _, axis = call
    start: Size = 0
    results = []
    for piece in results_of(first.op):
        results.append(build.narrow(x, axis, start, piece.shape[axis]))
        start += piece.shape[axis]
    return results


@PASS.rewrite("aten.cat", "prims.cat")
def concatenate(result: Tensor, pieces: Sequence[Tensor], axis: int) -> Tensor:
    # An empty vector may stand among pieces of any rank.
    kept = [build.convert(piece, result.dtype) for piece in pieces if piece.rank == result.rank]
    return _joined(kept, axis_of(axis, result.rank), result.shape[axis])


def _joined(pieces: Sequence[Tensor], axis: int, length: Size | None = None) -> Tensor:
    """Concatenates so that no size comes out as a long sum of unbacked sizes."""
    if sum(depends_on_values(piece.shape[axis]) for piece in pieces) > MOST_TERMS:
        groups = (pieces[at : at + MOST_TERMS] for at in range(0, len(pieces), MOST_TERMS))
        return _joined([_joined(group, axis) for group in groups], axis, length)
    whole = build.concat(pieces, axis)
    length = new_size("the length of a concatenation") if length is None else length
    if is_awaited(length):
        settle(length, scalar.size(whole.shape[axis]), most=whole.shape[axis])
    if length == whole.shape[axis] or not depends_on_values(length):
        return whole
    return build.copy(build.reshape(whole, build.replaced(whole.shape, axis, length)))
