"""What is refused before PyTorch decomposes the model, since its own errors would not name it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.frontend import frames
from torchkiln.frontend.dtypes import tensors_of
from torchkiln.ir.locations import Obstacle

_SMOOTH_RESIZES = ("linear", "bicubic")


def schema_name(op: Any) -> str:
    """The op's name as it will stand in the IR, such as `aten.add.Tensor`."""
    return str(op).removesuffix(".default")


def inexact_resizes(program: ExportedProgram) -> Iterator[Obstacle]:
    for node in program.graph.nodes:
        name, tensors = schema_name(node.target), tensors_of(node)
        is_smooth = "upsample" in name and any(kind in name for kind in _SMOOTH_RESIZES)
        if is_smooth and not tensors[0].is_floating_point():
            reason = "eager resizes integers in fixed point, by CPU; convert the image to floats"
            yield Obstacle(name, frames.spell(frames.frame_of_node(node)), reason)


def complex_numbers(program: ExportedProgram) -> Iterator[Obstacle]:
    """The ops that first make one."""

    def is_complex(node: torch.fx.Node) -> bool:
        return any(tensor.is_complex() for tensor in tensors_of(node))

    for node in program.graph.nodes:
        if is_complex(node) and not any(map(is_complex, node.all_input_nodes)):
            reason = "complex numbers are not supported; keep the real and imaginary parts apart"
            yield Obstacle(
                schema_name(node.target), frames.spell(frames.frame_of_node(node)), reason
            )
