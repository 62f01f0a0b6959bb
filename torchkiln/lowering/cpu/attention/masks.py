"""Transposing the masks in attention's formula for its scores."""

from dataclasses import replace

from torchkiln.analysis.layout import locate
from torchkiln.dialect import Transpose, build
from torchkiln.dialect.scalar import READ, Scalar, substitute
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
