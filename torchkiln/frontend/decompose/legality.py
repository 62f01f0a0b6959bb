"""Finding the ops to refuse before decomposition: PyTorch's own errors would not name them."""

from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram

from torchkiln.frontend import frames
from torchkiln.frontend.dtypes import tensors_of
from torchkiln.ir.locations import IllegalOp

_SMOOTH_RESIZES = ("linear", "bicubic")


def schema_name(op: Any) -> str:
    """Returns the op's name as it will stand in the IR, such as `aten.add.Tensor`."""
    return str(op).removesuffix(".default")


def inexact_resizes(program: ExportedProgram) -> Iterator[IllegalOp]:
    for node in program.graph.nodes:
        name, tensors = schema_name(node.target), tensors_of(node)
        is_smooth = "upsample" in name and any(kind in name for kind in _SMOOTH_RESIZES)
        if is_smooth and not tensors[0].is_floating_point():
            reason = "eager resizes integers in fixed point, by CPU; convert the image to floats"
            yield IllegalOp(name, frames.spell(frames.frame_of_node(node)), reason)
