"""Matmuls of one input by several constant weights, as one wider matmul."""

import itertools

import numpy as np

from torchkiln.dialect import Matmul, build, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    LOOKUP,
    READ,
    Scalar,
    accumulator,
    substitute,
    tensors_in,
)
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.rewrite import Pass, replace_uses
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.bias import adding, bias_of

PASS = Pass("merge-matmuls", "Merge Q, K and V into one matmul, and gate and up into another")


def _mergeable(first: Matmul, other: Matmul) -> bool:
    alike = (other.lhs, other.rhs.dtype, other.rhs.rank) == (first.lhs, first.rhs.dtype, 2)
    return (
        alike and first.lhs.dtype.is_float and other.parts == 1 and array_of(other.rhs) is not None
    )


def _side_by_side(ops: list[Matmul]) -> Tensor:
    # Joined as rows, which is how linear layers store them, so that the copy is sequential.
    return derive("join", [op.rhs for op in ops], lambda *w: np.concatenate([x.T for x in w]).T)


@PASS.rewrite(Matmul)
def gated(op: Matmul) -> Tensor | None:
    """Merges the two matmuls of `f(x @ gate, x @ up)`, with `f` in the epilogue."""
    for tensor in tensors_in([op.epilogue], READ):
        gate = producer(tensor, Matmul)
        if not gate or not (_mergeable(op, op) and _mergeable(op, gate)):
            continue
        if gate.type.shape != op.type.shape or len(tensor.readers) > 1:
            continue
        if tensor in tensors_in([op.epilogue], LOOKUP):
            continue

        def change(node: Scalar, gate: Matmul = gate) -> Scalar | None:
            if node.op == ACCUMULATOR:
                return accumulator(node.dtype, 1)
            return gate.epilogue if (node.op, node.detail) == (READ, gate.result) else None

        (epilogue,) = substitute([op.epilogue], change)
        if len(tensors_in([epilogue])) > Matmul.MOST_TENSORS:
            continue
        return op.but(rhs=_side_by_side([gate, op]), parts=2, epilogue=epilogue).emit()
    return None


def _feeds_an_epilogue(op: Matmul) -> bool:
    siblings = (as_kind(reader, Matmul) for reader in op.result.readers)
    return any(sibling and sibling.lhs == op.lhs for sibling in siblings)


@PASS.rewrite(Matmul, after=gated)
def siblings(op: Matmul) -> Tensor | None:
    """Merges projections that only add a bias. Each reader then takes a slice."""
    if not op.type.dtype.is_float:
        return None
    found = [as_kind(reader, Matmul) for reader in op.lhs.readers if reader != op.origin]
    beside = [other for other in found if other and other.origin.block == op.origin.block]
    later = [other for other in beside if op.origin.is_before_in_block(other.origin)]
    group, biases = [], []
    for other in [op, *later]:
        alike = _mergeable(op, other) and other.type.dtype is op.type.dtype
        bias = bias_of(other) if alike and other.result.readers else None
        if bias is not None and not _feeds_an_epilogue(other):
            group.append(other)
            biases.append(bias)
    if len(group) < 2 or group[0] is not op:
        return None
    bias = np.concatenate(biases)
    type = op.type.with_shape(build.replaced(op.type.shape, -1, len(bias)))
    merged = op.but(rhs=_side_by_side(group), epilogue=adding(bias, op), types=(type,)).emit()
    starts = np.cumsum([0, *map(len, biases)]).tolist()
    first, *rest = (build.narrow(merged, -1, a, b - a) for a, b in itertools.pairwise(starts))
    for other, piece in zip(group[1:], rest):
        replace_uses(other.result, piece)
    return first
