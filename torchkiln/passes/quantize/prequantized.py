"""Weights that a model holds as integers with scales, as torchao's do, stay integers."""

from typing import NamedTuple

import numpy as np

from torchkiln.common.dtypes import F32, I8
from torchkiln.dialect import BlockMatmul, Map, Matmul, Reshape, Transpose, producer
from torchkiln.dialect.scalar import (
    LOOKUP,
    READ,
    Scalar,
    accumulator,
    known_values,
    lookup,
    read,
    substitute,
    tensors_in,
)
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.legalize.expand import finished
from torchkiln.passes.quantize.int4_expansion import as_int4, grouped_product, int4_product
from torchkiln.passes.quantize.weight_rows import column_values, once, with_accumulators

PASS = Pass("keep-encodings", "Multiply by weights that are stored as integers, without widening")

_CASTS = ("arith.extf", "arith.truncf", "arith.sitofp")


class _Encoded(NamedTuple):
    """`integers[rows, K]`, with a scale and a shift for each group of a row."""

    integers: np.ndarray
    scales: np.ndarray
    shifts: np.ndarray

    @property
    def group(self) -> int:
        return self.integers.shape[1] // self.scales.shape[1]


def _known(node: Scalar) -> np.ndarray | None:
    return _known(node.operands[0]) if node.op in _CASTS else known_values(node)


def _affine(node: Scalar) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Matches an affine function of integers.

    Returns them, their factor, and what is then added.
    """
    if node.op == READ and node.detail.dtype is I8 and (known := array_of(node.detail)) is not None:
        return known, np.ones(()), np.zeros(())
    if node.op not in (*_CASTS, "arith.subf", "arith.mulf"):
        return None
    inner, other = _affine(node.operands[0]), _known(node.operands[-1])
    if node.op in _CASTS or inner is None:
        return inner
    if other is None:
        return None
    (integers, factor, shift), other = inner, other.astype(np.float64)
    is_product = node.op == "arith.mulf"
    return (
        (integers, factor * other, shift * other)
        if is_product
        else (integers, factor, shift - other)
    )


def _encoded(matrix: Tensor, *, by_column: bool = False) -> _Encoded | None:
    if turn := producer(matrix, Transpose):
        return _encoded(turn.input, by_column=not by_column) if matrix.rank == 2 else None
    view = producer(matrix, Reshape)
    source = producer(view.input if view else matrix, Map)
    found = source and len(source.types) == 1 and matrix.rank == 2 and _affine(source.body[0])
    if not source or not found or found[0].shape != source.shape or 0 in source.shape:
        return None
    if source.shape[0] != matrix.shape[0] or (by_column and view):
        return None
    integers, *factors = (x.reshape((1,) * (found[0].ndim - x.ndim) + x.shape) for x in found)
    integers, *factors = (x.T if by_column else x for x in (integers, *factors))
    if any(x.shape[-1] != 1 for x in factors):
        return None
    spread = (np.broadcast_to(x, (*integers.shape[:-1], 1)).astype(np.float32) for x in factors)
    return _Encoded(*(x.reshape(len(integers), -1) for x in (integers, *spread)))


@PASS.rewrite(Matmul)
def linear(op: Matmul) -> Tensor | None:
    found = _encoded(op.rhs, by_column=True) if op.lhs.dtype.widened is F32 else None
    if found is None or op.parts > 1:
        return None
    integers, scales, shifts = found
    if found.group % BlockMatmul.BLOCK == 0 and -8 <= integers.min() <= integers.max() < 8:
        (int4,) = once("packed int4", integers, lambda: (as_int4((integers + 8).view(np.uint8)),))
        blocks = [x.repeat(found.group // BlockMatmul.BLOCK, 1) for x in (scales, shifts)]
        sizes, moves = map(constant, blocks)
        return finished(op, int4_product(op.lhs, constant(int4), sizes, moves))
    if scales.shape[1] > 1 or shifts.any():
        size, move = (read(constant(x[..., None])) for x in (scales, shifts))
        steps = constant(integers.reshape(*scales.shape, -1))
        weight = read(steps).to(F32) * size + move
        return finished(op, grouped_product(op.lhs, weight, steps.shape))
    scale_of = column_values(op, scales[:, 0])
    epilogue = with_accumulators(op.epilogue, lambda part: accumulator(F32) * scale_of(part))
    return op.but(rhs=constant(integers.T), epilogue=epilogue).emit()


@PASS.rewrite(Map)
def embedding(op: Map) -> list[Tensor] | None:
    tables = {x: found for x in tensors_in(op.body, LOOKUP) if (found := _encoded(x))}

    def change(node: Scalar) -> Scalar | None:
        if node.op != LOOKUP or node.detail not in tables:
            return None
        found, (row, column) = tables[node.detail], node.operands
        scale, shift = (lookup(constant(x), [row, column / found.group]) for x in found[1:])
        return (lookup(constant(found.integers), [row, column]).to(F32) * scale + shift).to(
            node.dtype
        )

    return op.but(body=substitute(op.body, change)).emit_all() if tables else None
