"""Running the part of a graph that depends on constants alone, in eager PyTorch."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend import frames
from torchkiln.ir.locations import at_line

# A result may outgrow its operands only up to this size. Larger ones are cheaper to compute.
_GROWTH_LIMIT = 4 << 20


def _bytes(nest: Any) -> Any:
    tensors = (leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _is_foldable(node: Node, known: dict[Node, Any]) -> bool:
    if node.op != "call_function" or not all(source in known for source in node.all_input_nodes):
        return False
    if node.target is operator.getitem:
        return True
    if not isinstance(node.target, torch._ops.OpOverload) or node.meta.get("val") is None:
        return False
    if torch.Tag.nondeterministic_seeded in node.target.tags or "dequantize" in str(node.target):
        return False
    size = _bytes(node.meta["val"])
    operands = _bytes([known[source] for source in node.all_input_nodes])
    # Folding `empty` would store whatever memory held.
    return (
        isinstance(size, int) and size <= max(_GROWTH_LIMIT, operands) and "empty" not in node.name
    )


def fold_constants(graph: Graph, weights: dict[Node, torch.Tensor]) -> dict[Node, Any]:
    """The values of the nodes that are known at compile time."""
    known: dict[Node, Any] = dict(weights)
    for node in graph.nodes:
        if node not in known and _is_foldable(node, known):
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            if "device" in kwargs:
                kwargs = {**kwargs, "device": "cpu"}
            try:
                known[node] = node.target(*args, **kwargs)
            except (IndexError, RuntimeError) as error:
                line = frames.spell(frames.frame_of_node(node))
                raise KilnError(f"{node.target}{at_line(line)}: {summarize(error)}") from error
    return known
