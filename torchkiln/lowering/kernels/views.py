"""Turning a view that moves no element into a reshape, which needs no kernel."""

from torchkiln.analysis.layout import Layout, locate
from torchkiln.dialect import build
from torchkiln.dialect.movement import View
from torchkiln.ir.tensor import Tensor


def as_reshape(op: View) -> Tensor | None:
    stored, layout = locate(op.result)
    is_whole = stored.type.count == op.type.count != 0
    if is_whole and layout == Layout.contiguous(op.type.shape):
        return build.reshape(stored, op.type.shape)
    return None
