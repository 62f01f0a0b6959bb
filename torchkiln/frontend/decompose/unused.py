"""Keeping indexing whose result is unused, since eager still raises for a bad index there."""

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torchkiln.frontend.compat.patches import keeping_ops
from torchkiln.frontend.compat.private import OpOverload
from torchkiln.frontend.decompose.legality import schema_name
from torchkiln.frontend.dtypes import tensors_of, why_unsupported

aten = torch.ops.aten

INDEXING = {
    getattr(packet, overload)
    for packet in (
        aten.embedding,
        aten.gather,
        aten.index,
        aten.index_copy,
        aten.index_put,
        aten.index_reduce,
        aten.index_select,
        aten.put,
        aten.scatter,
        aten.scatter_add,
        aten.scatter_reduce,
    )
    for overload in packet.overloads()
}


def drop_uncheckable(module: GraphModule, converted: frozenset[str]) -> None:
    """Removes unused work that we cannot compile, so that it is never the reason for a refusal."""
    used: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.is_impure() or used.intersection(node.users):
            used.add(node)
    dropped: dict[Node, None] = {}
    for node in module.graph.nodes:
        if node not in used and (
            not _is_plain(node, converted) or any(x in dropped for x in node.all_input_nodes)
        ):
            dropped[node] = None
    for node in reversed(dropped):
        module.graph.erase_node(node)
    if dropped:
        with keeping_ops(INDEXING):
            module.graph.eliminate_dead_code()
        module.recompile()


def _is_plain(node: Node, converted: frozenset[str]) -> bool:
    tensors = tensors_of(node)
    is_op = isinstance(node.target, OpOverload)
    if tensors and is_op and schema_name(node.target) not in converted:
        return False
    return not has_free_unbacked_symbols(tensors) and not any(map(why_unsupported, tensors))
