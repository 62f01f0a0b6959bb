"""A program cut short after one of its ops, to see the tensors that are alive there."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Interpreter, Node

from torchkiln.common.torch_tensors import to_array
from torchkiln.frontend import frames
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.decompose.legality import schema_name
from torchkiln.frontend.float64 import InDouble
from torchkiln.verify.reference import Reference


class Probes:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._program = reference, reference.program
        self._order = {node: position for position, node in enumerate(self._program.graph.nodes)}
        calls = (node for node in self._order if node.op == "call_function" and node.users)
        self.ops = [node for node in calls if isinstance(node.meta.get("val"), torch.Tensor)]

    def alive_after(self, count: int) -> list[Node]:
        """Returns those of the first `count` ops whose results are still needed."""
        cut = self._order[self.ops[count - 1]]
        return [
            node for node in self.ops[:count] if any(self._order[user] > cut for user in node.users)
        ]

    def describe(self, position: int) -> tuple[str, str | None]:
        node = self.ops[position]
        made_by = node.args[0] if node.target.__name__ == "getitem" else node
        return schema_name(made_by.target), frames.spell(frames.frame_of_node(made_by))

    def eager(
        self, inputs: Sequence[np.ndarray], nodes: Sequence[Node], *, f64: bool = False
    ) -> list[np.ndarray]:
        wanted = dict.fromkeys(nodes)
        arguments = self._reference.graph_arguments(inputs)

        class Recording(Interpreter):
            def run_node(self, node: Node) -> Any:
                value = super().run_node(node)
                if node in wanted:
                    wanted[node] = value
                return value

        with quiet_torch(), torch.no_grad(), InDouble() if f64 else contextlib.nullcontext():
            Recording(self._program.graph_module).run(*arguments, enable_io_processing=False)
        return [to_array(tensor) for tensor in wanted.values()]
