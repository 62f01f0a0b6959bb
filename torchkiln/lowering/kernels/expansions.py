"""Formulas for what a processor has no one instruction for. A kernel holds bf16 as its bits."""

import math
from collections.abc import Sequence

from torchkiln.common.dtypes import BF16, F32, I16, I32, U16
from torchkiln.dialect.scalar import CONSTANT, Scalar, select
from torchkiln.lowering import maths


def _extremum(wins: str, left: Scalar, right: Scalar) -> Scalar:
    if CONSTANT in (left.op, right.op):
        return select(left.is_nan(), left, select(left.compare(wins, right), left, right))
    # A NaN of our own keeps LLVM from merging the selects, so the inner one is one instruction.
    return select(right.is_nan(), math.nan, select(right.compare(wins, left), right, left))


def expansion(
    functions: maths.Functions, node: Scalar, operands: Sequence[Scalar]
) -> Scalar | None:
    """Returns another formula for `node`, over its evaluated operands."""
    if node.op in ("arith.maximumf", "arith.minimumf"):
        return _extremum("gt" if "max" in node.op else "lt", *operands)
    if node.op == "arith.extf" and operands[0].dtype is BF16:
        return (operands[0].reinterpreted(U16).to(I32) << 16).bitcast(F32)
    if node.op == "arith.truncf" and node.dtype is BF16:
        return maths.bf16_bits(*operands).to(I16).reinterpreted(BF16)
    return maths.expand(functions, node, operands)
