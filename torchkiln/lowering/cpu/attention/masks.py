"""Analysing the masks in attention's formula for its scores."""

from dataclasses import replace

from torchkiln.analysis.layout import locate
from torchkiln.dialect import Transpose, build
from torchkiln.dialect.scalar import ACCUMULATOR, CONSTANT, READ, Scalar, contains, substitute
from torchkiln.ir.constants import array_of, derive


def _along_queries(node: Scalar) -> Scalar | None:
    if node.op != READ or node.detail.rank < 2 or locate(node.detail)[1].stride(-2) in (0, 1):
        return None
    if array_of(node.detail) is None:
        flipped = build.copy(build.move_axis(node.detail, -1, -2))
    else:
        flipped = derive("flip", [node.detail], lambda mask: mask.swapaxes(-1, -2).copy())
    order = (*range(flipped.rank - 2), flipped.rank - 1, flipped.rank - 2)
    return replace(
        node, detail=Transpose(input=flipped, order=order, types=(node.detail.type,)).emit()
    )


def with_flipped_masks(scores: Scalar) -> Scalar:
    """Makes the formula read transposed copies of its masks.

    IREE merges those that layers share.
    """
    return substitute([scores], _along_queries)[0]


def _is_bounded(node: Scalar) -> bool:
    """Returns whether it is the product, perhaps scaled or capped."""
    if node.op in ("arith.mulf", "arith.divf"):
        return node.operands[1].op == CONSTANT and _is_bounded(node.operands[0])
    return node.op == ACCUMULATOR or (node.op == "math.tanh" and _is_bounded(node.operands[0]))


def _only_offsets(node: Scalar) -> bool:
    if _is_bounded(node) or not contains([node], ACCUMULATOR):
        return True
    if node.op == "arith.select" and contains(node.operands[:1], ACCUMULATOR):
        return False
    return node.op in ("arith.addf", "arith.select") and all(map(_only_offsets, node.operands))


def may_hide_keys(scores: Scalar) -> bool:
    """Returns whether the formula has a mask that hides a key whatever the key's product is."""
    return _only_offsets(scores) and not _is_bounded(scores)
