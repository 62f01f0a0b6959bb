"""Running the part of a graph that depends on constants alone, in eager PyTorch."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import OpOverload, pytree
from torchkiln.ir.locations import at_line

# A result may outgrow its operands only up to this size. Larger ones are cheaper to compute.
_GROWTH_LIMIT = 4 << 20
_aten = torch.ops.aten
_ON_THE_WAY = (
    _aten.sub.Tensor,
    _aten.mul.Tensor,
    _aten.view.default,
    _aten.permute.default,
    _aten._to_copy.default,
)
_WEIGHT_PLACES = {_aten.embedding.default: 0, _aten.mm.default: 1, _aten.linear.default: 1}


def _bytes(nest: Any) -> Any:
    tensors = (leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _widens_a_quantized_weight(node: Node) -> bool:
    """Returns whether the op widens int8 weights, as torchao's layers do.

    Such an op is not folded, so that `passes/quantize/prequantized.py` can keep the integers.
    """
    if node.target is not _aten._to_copy.default or not node.meta["val"].is_floating_point():
        return False
    integers = node.args[0].meta["val"]
    if integers.dtype != torch.int8 or integers.dim() < 2:
        return False
    while len(users := _users(node)) == 1 and users[0].target in _ON_THE_WAY:
        if users[0].args[0] is not node:
            return False
        node = users[0]
    places = [_WEIGHT_PLACES.get(user.target) for user in users]
    is_weight = (at is not None and x.args[at] is node for x, at in zip(users, places))
    return node.meta["val"].dim() == 2 and all(is_weight)


def _users(node: Node) -> list[Node]:
    return [x for x in node.users if x.target is not _aten._assert_tensor_metadata.default]


def _is_foldable(node: Node, known: dict[Node, Any]) -> bool:
    if node.op != "call_function" or not all(source in known for source in node.all_input_nodes):
        return False
    if node.target is operator.getitem:
        return True
    if not isinstance(node.target, OpOverload) or node.meta.get("val") is None:
        return False
    if torch.Tag.nondeterministic_seeded in node.target.tags or "dequantize" in str(node.target):
        return False
    if _widens_a_quantized_weight(node):
        return False
    size = _bytes(node.meta["val"])
    operands = _bytes([known[source] for source in node.all_input_nodes])
    # Folding `empty` would store whatever memory held.
    return (
        isinstance(size, int) and size <= max(_GROWTH_LIMIT, operands) and "empty" not in node.name
    )


def fold_constants(graph: Graph, weights: dict[Node, torch.Tensor]) -> dict[Node, Any]:
    """Returns the values of the nodes that are known at compile time."""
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
