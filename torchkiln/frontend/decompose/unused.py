"""Indexing whose result is unused. Eager still raises for a bad index there, so we check it."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import _side_effectful_functions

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


@contextlib.contextmanager
def keeping_indexing() -> Iterator[None]:
    added = INDEXING - _side_effectful_functions
    _side_effectful_functions.update(added)
    try:
        yield
    finally:
        _side_effectful_functions.difference_update(added)


def drop_uncheckable(module: GraphModule, raised: frozenset[str]) -> None:
    """Work that only an unused result needs must never be the reason that a model is refused."""
    used: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.is_impure() or used.intersection(node.users):
            used.add(node)
    dropped: dict[Node, None] = {}
    for node in module.graph.nodes:
        if node not in used and (
            not _is_plain(node, raised) or any(x in dropped for x in node.all_input_nodes)
        ):
            dropped[node] = None
    for node in reversed(dropped):
        module.graph.erase_node(node)
    if dropped:
        with keeping_indexing():
            module.graph.eliminate_dead_code()
        module.recompile()


def _is_plain(node: Node, raised: frozenset[str]) -> bool:
    tensors = tensors_of(node)
    is_op = isinstance(node.target, torch._ops.OpOverload)
    if tensors and is_op and schema_name(node.target) not in raised:
        return False
    return not has_free_unbacked_symbols(tensors) and not any(map(why_unsupported, tensors))
