"""Ops with no linalg form of their own, in terms of maps and plain matmuls."""

import math
from dataclasses import replace

import numpy as np

from torchkiln.common.dtypes import BF16, F32, I64
from torchkiln.dialect import (
    Attention,
    Conv,
    Distance,
    Fused,
    Map,
    Matmul,
    Pool,
    Scatter,
    Slice,
    build,
    producer,
    scalar,
)
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    LOOKUP,
    READ,
    Scalar,
    indices,
    lookup,
    read,
    select,
    substitute,
)
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering import maths
from torchkiln.lowering.kernels.layout import locate

PASS = Pass("expand-ops", "Express attention, pooling and distances as maps and matmuls")
EPILOGUES = Pass("split-epilogues", "Move each epilogue into a map, for IREE to fuse again")
TABLES = Pass("store-tables", "Copy each slice that a map looks up in")
_SMALL = 128


def _filled(formula: Scalar, *totals: Tensor) -> Scalar:
    return substitute([formula], lambda n: read(totals[n.detail]) if n.op == ACCUMULATOR else None)[
        0
    ]


def finished(op: Fused, *totals: Tensor) -> Tensor:
    shaped = (build.reshape(total, op.type.shape) for total in totals)
    return build.compute(op.type.shape, _filled(op.epilogue, *shaped).to(op.type.dtype))


@PASS.rule(Pool)
def pool(op: Pool) -> Tensor:
    shape, axes, at = op.taps()
    wide = accumulator_dtype(op.input.dtype)
    padding = scalar.number(scalar.identity_of(op.kind, wide), wide)
    value = select(build.inside(at, op.input.shape), lookup(op.input, at).to(wide), padding)
    return finished(op, *build.compute_all(shape, [], [value.reduce(op.kind)], axes, "pool"))


def _pair(position: Scalar, count: Size) -> tuple[Scalar, Scalar]:
    """The row and column of a position in the condensed upper triangle."""
    # Counted from the end, row r starts at r(r + 1)/2. The f32 root is off by one at most.
    back = position.like(count * (count - 1) // 2 - 1) - position
    row = (((back * 8 + 1).to(F32).apply("sqrt") - 1) * 0.5).to(I64)
    row = row + ((row + 1) * (row + 2) / 2 <= back).to(I64) - (row * (row + 1) / 2 > back).to(I64)
    return row.like(count - 2) - row, row.like(count - 1) - (back - row * (row + 1) / 2)


@PASS.rule(Distance)
def distance(op: Distance) -> Tensor:
    shape = (*op.type.shape, op.lhs.shape[-1])
    if op.condensed:
        position, feature = indices(shape)
        left, right = (lookup(op.lhs, [row, feature]) for row in _pair(position, op.lhs.shape[0]))
    else:
        left = read(build.reshape(op.lhs, (*op.lhs.shape[:-1], 1, shape[-1])))
        right = read(build.reshape(op.rhs, (*op.rhs.shape[:-2], 1, *op.rhs.shape[-2:])))
    total = op.term(left.widened(), right.widened()).reduce(op.reduction)
    total = total.max(0) if op.reduction == "max" else total
    return finished(op, *build.compute_all(shape, [], [total], [len(shape) - 1], "distance"))


def attention_weights(op: Attention, products: Tensor) -> Tensor:
    scores = _filled(op.masked_scores, products)
    lowest = float(np.finfo(scores.dtype.numpy).min)  # A row of only -∞ then has no NaN.
    shifted = (scores - scores.reduce("max").max(lowest)).apply("exp")
    total = shifted.reduce("sum")
    weights = (shifted / total.max(math.ulp(1))).to(op.value.dtype)  # Only an empty row is below 1.
    return build.compute_all(op.scores_shape, [weights], [], [op.type.rank - 1], "softmax")[0]


@PASS.rule(Attention)
def attention(op: Attention) -> Tensor:
    weights = attention_weights(op, build.matmul(op.query, build.move_axis(op.key, -1, -2)))
    return finished(op, build.matmul(weights, op.value))


@PASS.rule(Scatter)
def separate(op: Scatter) -> Tensor | None:
    """A scatter works in place, even if it reads the same memory. So copy what it reads there."""
    target = locate(op.destination)[0]
    rows, updates = (build.copy(x) if locate(x)[0] == target else x for x in (op.rows, op.updates))
    return (
        None
        if (rows, updates) == (op.rows, op.updates)
        else op.but(rows=rows, updates=updates).emit()
    )


def is_sliced(tensor: Tensor) -> bool:
    """IREE moves a slice into its reader's kernel, and there fails to gather or scatter."""
    view = producer(tensor, View)
    return view is not None and (isinstance(view, Slice) or is_sliced(view.input))


@TABLES.rule(Map)
def really_copy(op: Map) -> Tensor | None:
    """IREE turns a plain copy into a second name for the same memory, but not a lookup."""
    source = op.body[0].detail
    if op.label != "copy" or op.body[0].op != READ or is_sliced(source):
        return None
    return op.but(body=(lookup(source, indices(op.shape)),)).emit()


@TABLES.rule(Map)
def store_tables(op: Map) -> list[Tensor] | None:
    copies = {x: build.copy(x) for x in scalar.tensors_in(op.body, LOOKUP) if is_sliced(x)}

    def change(node: Scalar) -> Scalar | None:
        is_copied = node.op == LOOKUP and node.detail in copies
        return replace(node, detail=copies[node.detail]) if is_copied else None

    return op.but(body=substitute(op.body, change)).emit_all() if copies else None


def _widened_now(node: Scalar) -> Scalar | None:
    """IREE inlines a small constant into its kernel, where SPIR-V cannot widen bf16."""
    if node.op != "arith.extf":
        return None
    (source,) = node.operands
    array = array_of(source.detail) if (source.op, source.dtype) == (READ, BF16) else None
    return None if array is None or array.size > _SMALL else read(constant(array.astype(F32.numpy)))


def elementary_functions(functions: maths.Functions) -> Pass:
    step = Pass("expand-maths", "Express elementary functions as plain arithmetic")

    @step.rule(Map)
    def expand(op: Map) -> list[Tensor] | None:
        body = substitute(maths.expand_all(functions, op.body), _widened_now)
        return None if body == op.body else op.but(body=body).emit_all()

    return step


@EPILOGUES.rule(Matmul, Conv)
def split(op: Matmul | Conv) -> Tensor | None:
    parts = op.parts if isinstance(op, Matmul) else 1
    if op.epilogue.op == ACCUMULATOR and parts == 1:
        return None
    wide, columns = op.accumulator_dtype, op.type.shape[-1]
    type = op.type.with_shape(build.replaced(op.type.shape, -1, columns * parts)).with_dtype(wide)
    bare = op.but(epilogue=scalar.accumulator(wide), types=(type,))
    totals = (bare.but(parts=1) if parts > 1 else bare).emit()
    return finished(
        op, *(build.narrow(totals, -1, part * columns, columns) for part in range(parts))
    )
