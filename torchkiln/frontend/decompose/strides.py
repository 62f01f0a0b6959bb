"""Rewriting `as_strided`, which reads the memory behind a view, to take that memory as a tensor."""

import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend.dtypes import all_nodes, tensors_of

aten = torch.ops.aten

_READERS = (aten.as_strided.default, aten.as_strided_copy.default)


def is_whole_storage(tensor: torch.Tensor) -> bool:
    size = tensor.numel() * tensor.element_size()
    return tensor.is_contiguous() and statically_known_true(
        tensor.untyped_storage().nbytes() == size
    )


def _base_of(node: Node) -> Node:
    source = node.args[0] if node.target is operator.getitem else node
    return _base_of(source.args[0]) if getattr(source.target, "is_view", False) else node


def read_from_storage(module: GraphModule) -> None:
    """Rewrites each `as_strided`, unless its memory has gaps or a layout that depends on sizes."""
    for node in all_nodes(module):
        if node.target not in _READERS or is_whole_storage(view := node.args[0].meta["val"]):
            continue
        base = _base_of(node.args[0])
        stored, (_, shape, strides, *given) = base.meta["val"], node.args
        offset = next(iter(given), node.kwargs.get("storage_offset"))
        offset = view.storage_offset() if offset is None else offset
        order = list(stored.dim_order())
        in_order = stored.permute(order)
        is_known = isinstance(offset, int | Node) and stored.dtype == view.dtype
        if is_known and is_whole_storage(in_order):
            with node.graph.inserting_before(node):
                storage = node.graph.call_function(aten.permute.default, (base, order))
            storage.meta["val"] = in_order
            node.args, node.kwargs = (storage, shape, strides, offset), {}


def drop_memory_offsets(module: GraphModule) -> None:
    """Removes export's assertions on the offsets of slices, which mean nothing in our IR."""
    dropped: dict[Node, None] = {}
    for node in all_nodes(module):
        is_offset = node.target is aten.sym_storage_offset.default
        if is_offset or any(x in dropped for x in node.all_input_nodes):
            dropped[node] = None
    for node in reversed(dropped):
        if not node.users and node.op != "output" and not tensors_of(node):
            node.graph.erase_node(node)
