"""Views, concatenation and scatter, as tensor and linalg ops."""

from torch_mlir import ir

from torchkiln.analysis.views import behind_views, is_sliced
from torchkiln.common.dtypes import BOOL
from torchkiln.dialect import (
    Broadcast,
    Concat,
    Map,
    Reshape,
    Scatter,
    Slice,
    Transpose,
    build,
    producer,
    scalar,
)
from torchkiln.dialect.scalar import SSA, Scalar
from torchkiln.ir.builder import create, scalar_type, segments, value_of
from torchkiln.ir.constants import array_of
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Shape, Size, static
from torchkiln.ir.tensor import Tensor, TensorType, from_builtin, to_builtin
from torchkiln.lowering.host.shape_materialization import Sizes
from torchkiln.lowering.portable.linalg import evaluate, generic

SCATTERS = Pass("lower-scatters", "Lower kiln.scatter to IREE's scatter")
PASS = Pass("lower-movement", "Lower views and concatenation to tensor and linalg ops")

_DYNAMIC = -(1 << 63)


def _spelled(sizes: Shape) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else _DYNAMIC for size in sizes)


def _hidden(value: ir.Value) -> ir.Value:
    return value_of("util.optimization_barrier", [value], value.type)


def _runs(fine: Shape, coarse: Shape) -> list[list[int]] | None:
    """Returns the runs of `fine`'s axes that make each of `coarse`'s, if it only merges axes."""
    runs: list[list[int]] = []
    axis = 0
    for position, size in enumerate(coarse):
        runs.append([])
        made: Size = 1
        while axis < len(fine) and (not runs[-1] or made != size or position == len(coarse) - 1):
            made *= fine[axis]
            runs[-1].append(axis)
            axis += 1
        # MLIR infers a merged size to be dynamic exactly if one of its parts is.
        is_static = static(fine[i] for i in runs[-1]) is not None
        if made != size or not runs[-1] or is_static != isinstance(size, int):
            return None
    return runs if all(size == 1 for size in fine[axis:]) else None


def _reshape(sizes: Sizes, value: ir.Value, old: TensorType, new: TensorType) -> ir.Value:
    """Reshapes by `collapse_shape` and `expand_shape` where it can: IREE fuses across those."""
    if old.rank > new.rank and (runs := _runs(old.shape, new.shape)) is not None:
        return value_of("tensor.collapse_shape", [value], new.builtin, reassociation=runs)
    if old.rank < new.rank and (runs := _runs(new.shape, old.shape)) is not None:
        operands, shape = [value, *sizes.dynamic(new.shape)], _spelled(new.shape)
        return value_of(
            "tensor.expand_shape",
            operands,
            new.builtin,
            reassociation=runs,
            static_output_shape=shape,
        )
    return sizes.reshape(value, old, new)


@PASS.rewrite(Reshape)
def reshape(op: Reshape) -> Tensor:
    sizes = Sizes()
    if 0 in op.type.shape:
        return from_builtin(sizes.empty(op.type), op.type)
    return from_builtin(_reshape(sizes, to_builtin(op.input), op.input.type, op.type), op.type)


def _rearranged(value: ir.Value, axes: list[int], type: TensorType) -> Tensor:
    output = (Sizes().empty(type), range(type.rank))
    return from_builtin(generic(type.rank, (), [(value, axes)], [output], lambda x: x[:1])[0], type)


@PASS.rewrite(Transpose)
def transpose(op: Transpose) -> Tensor:
    return _rearranged(to_builtin(op.input), list(build.inverse(op.order)), op.type)


@PASS.rewrite(Broadcast)
def broadcast(op: Broadcast) -> Tensor:
    axes = [axis for axis, size in enumerate(op.input.shape) if size != 1]
    squeezed = op.input.type.with_shape(op.input.shape[axis] for axis in axes)
    return _rearranged(
        _reshape(Sizes(), to_builtin(op.input), op.input.type, squeezed), axes, op.type
    )


def _extract(
    sizes: Sizes, source: Tensor, type: TensorType, axis: int, start: Size, step: int
) -> ir.Value:
    starts = build.replaced((0,) * type.rank, axis, start)
    offsets, extents = sizes.dynamic(starts), sizes.dynamic(type.shape)
    return value_of(
        "tensor.extract_slice",
        [to_builtin(source), *offsets, *extents],
        type.builtin,
        static_offsets=_spelled(starts),
        static_sizes=_spelled(type.shape),
        static_strides=build.replaced((1,) * type.rank, axis, step),
        operandSegmentSizes=segments(1, len(offsets), len(extents), 0),
    )


@PASS.rewrite(Slice)
def slice_(op: Slice) -> Tensor:
    if 0 in op.type.shape:  # It may start at the end, which MLIR takes to be out of bounds.
        return from_builtin(Sizes().empty(op.type), op.type)
    piece = _extract(Sizes(), op.input, op.type, op.axis, op.start, op.step)
    # IREE merges the slice of one element with the reshape after it, into an invalid op.
    return from_builtin(_hidden(piece) if op.type.count == 1 else piece, op.type)


@PASS.rewrite(Concat)
def concat(op: Concat) -> Tensor:
    pieces = [to_builtin(piece) for piece in op.inputs]
    return from_builtin(value_of("tensor.concat", pieces, op.type.builtin, dim=op.axis), op.type)


def _own(destination: Tensor) -> Tensor:
    """Hides a destination's origin.

    IREE would let two scatters with equal destinations share a buffer.
    """
    # With a constant as the other choice, an equal destination would fold the selection away.
    constants = (scalar.number(True, BOOL), scalar.number(0, destination.dtype))
    true, other = (
        scalar.read(from_builtin(_hidden(to_builtin(x)), x.type))
        for x in (build.compute((), value) for value in constants)
    )
    return build.compute(destination.shape, scalar.select(true, scalar.read(destination), other))


@SCATTERS.rewrite(Scatter)
def scatter(op: Scatter) -> Tensor:
    count = op.destination.shape[0]
    row = scalar.read(op.rows)
    safe_rows, kept = build.compute_all(
        op.rows.shape, [row.min(count - 1).max(0), build.inside([row], [count])]
    )
    # Otherwise IREE could compute the updates from memory that it is overwriting. It would merge
    # one copy with an equal one of the destination, so there are two.
    updates = build.copy(build.copy(op.updates))
    # Where it can see that they are constants, IREE loses the update of a single row.
    places = [to_builtin(tensor) for tensor in (safe_rows, kept)]
    if static(op.rows.shape):
        places = list(map(_hidden, places))
    destination = build.copy(op.destination) if is_sliced(op.destination) else op.destination
    if producer(source := behind_views(destination), Map) or array_of(source) is not None:
        destination = _own(destination)
    scattered = create(
        "iree_linalg_ext.scatter",
        [to_builtin(updates), *places, to_builtin(destination)],
        [op.type.builtin],
        1,
        dimension_map=(0,),
        unique_indices=False,
    )
    dtype = op.type.dtype
    block = scattered.regions[0].blocks.append(scalar_type(dtype), scalar_type(dtype))
    with ir.InsertionPoint(block):
        update, old = (Scalar(SSA, (), dtype, argument) for argument in block.arguments)
        create("iree_linalg_ext.yield", evaluate([op.merge(old, update)], {}))
    return from_builtin(scattered.result, op.type)
