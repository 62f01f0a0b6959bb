"""Builders that infer result types and fold what they can, for passes to compute with."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from torchkiln.common.dtypes import BOOL, I32, I64, DType
from torchkiln.common.errors import KilnError
from torchkiln.dialect.base import Ints, producer
from torchkiln.dialect.compute import Map, Matmul, accumulator_dtype
from torchkiln.dialect.movement import Broadcast, Check, Concat, Reshape, Slice, Transpose
from torchkiln.dialect.scalar import (
    CONSTANT,
    READ,
    Scalar,
    accumulator,
    lookup,
    number,
    read,
    select,
    substitute,
)
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.sizes import Shape, Size, static
from torchkiln.ir.tensor import Tensor, TensorType


def _folded(tensor: Tensor, fold: Callable[[np.ndarray], np.ndarray]) -> Tensor | None:
    array = array_of(tensor)
    return None if array is None else constant(fold(array))


def reshape(tensor: Tensor, shape: Iterable[Size]) -> Tensor:
    shape = tuple(shape)
    if tensor.shape != shape and (inner := producer(tensor, Reshape)):
        tensor = inner.input
    if tensor.shape == shape:
        return tensor
    if (sizes := static(shape)) is not None and (
        folded := _folded(tensor, lambda array: array.reshape(sizes))
    ):
        return folded
    return Reshape(input=tensor, types=(tensor.type.with_shape(shape),)).emit()


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return reshape(tensor, (1,) * (rank - tensor.rank) + tensor.shape)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes a tensor so that it broadcasts with its first axis at `axis`."""
    return reshape(vector, vector.shape + (1,) * (rank - axis - vector.rank))


def inverse(order: Sequence[int]) -> Ints:
    return tuple(order.index(axis) for axis in range(len(order)))


def transpose(tensor: Tensor, order: Iterable[int]) -> Tensor:
    order = tuple(order)
    if inner := producer(tensor, Transpose):
        tensor, order = inner.input, tuple(inner.order[axis] for axis in order)
    if order == tuple(range(tensor.rank)):
        return tensor
    type = tensor.type.with_shape(tensor.shape[axis] for axis in order)
    return (
        _folded(tensor, lambda array: array.transpose(order))
        or Transpose(input=tensor, order=order, types=(type,)).emit()
    )


def move_axis(tensor: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(tensor.rank) if axis != source % tensor.rank]
    order.insert(destination % tensor.rank, source % tensor.rank)
    return transpose(tensor, order)


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def narrow(tensor: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    axis %= tensor.rank
    if start == 0 and step == 1 and count == tensor.shape[axis]:
        return tensor
    if step == 1 and (joined := producer(tensor, Concat)) and joined.axis == axis:
        starts = itertools.accumulate((x.shape[axis] for x in joined.inputs), initial=0)
        for piece, own in zip(joined.inputs, starts):
            if (own, piece.shape[axis]) == (start, count):
                return piece
    if isinstance(start, int) and isinstance(count, int):
        window = (*[slice(None)] * axis, slice(start, start + count * step, step))
        if folded := _folded(tensor, lambda array: array[window]):
            return folded
    type = tensor.type.with_shape(replaced(tensor.shape, axis, count))
    return Slice(input=tensor, axis=axis, start=start, step=step, types=(type,)).emit()


def broadcast(tensor: Tensor, shape: Iterable[Size]) -> Tensor:
    shape = tuple(shape)
    tensor = with_rank(tensor, len(shape))
    if inner := producer(tensor, Broadcast):
        tensor = inner.input
    if not any(old == 1 != new for old, new in zip(tensor.shape, shape)):
        return reshape(tensor, shape)
    return Broadcast(input=tensor, types=(tensor.type.with_shape(shape),)).emit()


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    axis %= pieces[0].rank
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    shape = replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    type = pieces[0].type.with_shape(shape)
    return Concat(inputs=tuple(pieces), axis=axis, types=(type,)).emit()


def unbroadcast(node: Scalar) -> Scalar:
    """Makes a read skip a `kiln.broadcast`, since a read broadcasts by itself."""
    if node.op == READ and (spread := producer(node.detail, Broadcast)):
        return read(spread.input).to(node.dtype)
    return node


def compute_all(
    shape: Sequence[Size],
    whole: Sequence[Scalar],
    reduced: Sequence[Scalar] = (),
    axes: Iterable[int] = (),
    label: str = "elementwise",
) -> list[Tensor]:
    """Builds a `kiln.map`.

    Returns its results of the whole shape, then those of the reduced shape.
    """
    body = substitute([*whole, *reduced], unbroadcast)
    op = Map(shape=tuple(shape), axes=tuple(sorted(axes)), label=label, body=body, types=())
    types = [TensorType(op.shape, value.dtype) for value in whole]
    types += [TensorType(op.reduced_shape, value.dtype) for value in reduced]
    return op.but(types=tuple(types)).emit_all()


def compute(shape: Sequence[Size], value: Scalar, label: str = "elementwise") -> Tensor:
    if value.op == READ and value.detail.type == TensorType(tuple(shape), value.dtype):
        return value.detail
    if value.op == CONSTANT:
        filling = np.asarray(value.detail).astype(value.dtype.numpy)
        return broadcast(constant(filling), shape)
    return compute_all(shape, [value], label=label)[0]


def lookup_or(tensor: Tensor, at: Sequence[Scalar], fill: Scalar) -> Scalar:
    """Returns `tensor[at]`, or `fill` where that is out of range."""
    found = lookup(tensor, at)
    if fill.op == CONSTANT and str(fill.detail) in ("0", "0.0"):
        return found
    return select(inside(at, tensor.shape), found, fill)


def inside(at: Sequence[Scalar], shape: Sequence[Size]) -> Scalar:
    tests = [
        (index >= 0) & (index < size) for index, size in zip(at, shape) if not _fits(index, size)
    ]
    return functools.reduce(Scalar.__and__, tests) if tests else number(1, BOOL)


def ravel(at: Sequence[Scalar], shape: Sequence[Size]) -> Scalar:
    """Returns the row-major position of `at`."""
    position = number(0, I64)
    for index, size in zip(at, shape):
        position = position * size + index
    return position


def _fits(index: Scalar, size: Size) -> bool:
    return index.op == CONSTANT and isinstance(size, int) and 0 <= index.detail < size


def convert(tensor: Tensor, dtype: DType) -> Tensor:
    return compute(tensor.shape, read(tensor).to(dtype))


def copy(tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """Returns the same values, stored in row-major order."""
    value = Scalar(READ, (), tensor.dtype, tensor).to(dtype or tensor.dtype)
    types = (tensor.type.with_dtype(value.dtype),)
    return Map(shape=tensor.shape, label="copy", stored=True, body=(value,), types=types).emit()


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    finish: Callable[[Scalar], Scalar] = lambda total: total,
    *,
    cancels: bool = False,
) -> Tensor:
    shape = (*broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2]), lhs.shape[-2], rhs.shape[-1])
    epilogue = finish(accumulator(accumulator_dtype(lhs.dtype)))
    type = TensorType(shape, epilogue.dtype)
    return Matmul(lhs=lhs, rhs=rhs, cancels=cancels, epilogue=epilogue, types=(type,)).emit()


def check(shape: Sequence[Size], failed: Scalar, message: str) -> None:
    """Fails the call if `failed` holds at any position of `shape`."""
    if 0 in shape or (failed.op == CONSTANT and not failed.detail):
        return
    if failed.op == CONSTANT:
        raise KilnError(message)
    shape = tuple(shape) or (1,)
    anywhere = (failed.to(I32).reduce("max") > 0).to(BOOL)
    (flag,) = compute_all(shape, [], [anywhere], range(len(shape)), "check")
    Check(failed=flag, message=message, types=()).emit_all()
