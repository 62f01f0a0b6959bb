"""Splitting a functional graph into the subgraphs that we compile, and the ops left to PyTorch."""

import logging
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, optimization_hint
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from torchkiln import passes
from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.dialect.build import inverse
from torchkiln.driver.explain import explain
from torchkiln.dynamo.freezing import Frozen
from torchkiln.dynamo.subgraph import Subgraph, on_cpu, untraced
from torchkiln.frontend.compat.private import OpOverload, pytree
from torchkiln.frontend.decompose.legality import schema_name
from torchkiln.frontend.dtypes import DTYPES, tensors_of
from torchkiln.frontend.importer.graph import is_random
from torchkiln.frontend.sources.source import Source

aten = torch.ops.aten
_log = logging.getLogger("torchkiln")
_ATTENTION_KERNELS = {
    getattr(aten, f"_scaled_dot_product_{name}").default
    for name in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
}
_ATTENTION_OPTIONS = {x: x for x in ("attn_mask", "dropout_p", "is_causal", "scale")}
_ATTENTION_OPTIONS["attn_bias"] = "attn_mask"
_verdicts: dict[Hashable, bool] = {}


def compile_supported(module: GraphModule, options: Options, frozen: set[Node]) -> GraphModule:
    """`frozen` are the inputs to compile as constants."""
    constants = {node.name for node in frozen}
    _restore_attention(module)
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    devices = (x.device for node in module.graph.nodes for x in tensors_of(node))
    device = next((x for x in devices if x.type == "cuda"), torch.device("cpu"))
    refused = {node for node in calls if not _is_supported(node, device)}
    if names := sorted(
        {schema_name(x.target) for x in refused if isinstance(x.target, OpOverload)}
    ):
        _log.warning("torchkiln: these ops run in PyTorch: %s", ", ".join(names))
    ours = set(calls) - refused - _visible_views(calls, refused)
    support = create_op_support(lambda _modules, node: node in ours)
    partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    module = partitioner.partition_and_fuse()
    module.recompile()
    for node in module.graph.find_nodes(op="call_module"):
        graph = module.get_submodule(node.target)
        places = [i for i, x in enumerate(node.args) if x.name in constants]
        # A plain attribute is quicker to find and to call than a submodule.
        delattr(module, node.target)
        setattr(
            module,
            node.target,
            Frozen(graph, options, places) if places else Subgraph(graph, options),
        )
    return module


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _visible_views(calls: Sequence[Node], refused: set[Node]) -> set[Node]:
    """Returns the views that the caller or PyTorch gets: a module's results never share memory."""
    visible: set[Node] = set()
    for node in filter(_is_view, reversed(calls)):
        if any(x.op == "output" or x in refused or x in visible for x in node.users):
            visible.add(node)
    # The parts of a split go together.
    return visible | {x for node in visible for x in node.users if x.target is operator.getitem}


def _restore_attention(module: GraphModule) -> None:
    """Replaces PyTorch's own attention kernel, which AOTAutograd has picked, by the plain op.

    Only gradients need that kernel's other results.
    """
    for node in [x for x in module.graph.nodes if x.target in _ATTENTION_KERNELS]:
        if any(user.users for user in node.users if user.args[1]):
            continue
        given = dict(zip((x.name for x in node.target._schema.arguments), node.args)) | node.kwargs
        named = {
            ours: given[theirs] for theirs, ours in _ATTENTION_OPTIONS.items() if theirs in given
        }
        with module.graph.inserting_before(node):
            grouped = (
                {"enable_gqa": True}
                if node.args[0].meta["val"].size(1) != node.args[1].meta["val"].size(1)
                else {}
            )
            whole = module.graph.call_function(
                aten.scaled_dot_product_attention.default, node.args[:3], named | grouped
            )
            result = node.meta["val"][0]
            # Later views count on the kernel's strides.
            order = sorted(range(4), key=lambda axis: -optimization_hint(result.stride(axis)))
            laid_out = module.graph.call_function(aten.permute.default, (whole, order))
            copied = module.graph.call_function(
                aten.clone.default, (laid_out,), {"memory_format": torch.contiguous_format}
            )
            back = module.graph.call_function(aten.permute.default, (copied, list(inverse(order))))
        for new in (whole, laid_out, copied, back):
            new.meta = node.meta | {"val": result}
        for user in list(node.users):
            user.replace_all_uses_with(back)
            module.graph.erase_node(user)
        module.graph.erase_node(node)


def _is_supported(node: Node, device: torch.device) -> bool:
    if node.target is operator.getitem:
        return _is_supported(node.args[0], device)
    involved = [node, *node.all_input_nodes]
    values = pytree.tree_leaves([x.meta.get("val") for x in involved])
    if free_unbacked_symbols(
        [
            x
            for x in values
            if isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
        ]
    ):
        return False
    tensors = [tensor for x in involved for tensor in tensors_of(x)]
    if not all(
        x.dtype in DTYPES and x.layout is torch.strided and x.device == device for x in tensors
    ):
        return False
    if not tensors_of(node):
        # A piece takes no floats, so it computes from its inputs' sizes those that it needs.
        return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | int | float)
    if (
        not isinstance(node.target, OpOverload)
        or is_random(node)
        or "as_strided" in str(node.target)
    ):
        return False
    if schema_name(node.target) in passes.CONVERTED_OPS:
        return True
    key = (node.target, *(tensor.dtype for tensor in tensors))
    if key not in _verdicts:
        _verdicts[key] = _compiles_alone(node)
    return _verdicts[key]


def _compiles_alone(node: Node) -> bool:
    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros([optimization_hint(size) for size in value.shape], dtype=value.dtype)
        return optimization_hint(value) if isinstance(value, torch.SymInt) else value

    class Alone(torch.nn.Module):
        def forward(self, *values: Any) -> Any:
            given = dict(zip(node.all_input_nodes, values))
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), given.__getitem__)
            return node.target(*args, **on_cpu(kwargs))

    try:
        with untraced():
            inputs = tuple(example(x.meta["val"]) for x in node.all_input_nodes)
            return not explain({"main": Source(Alone(), inputs)}, Options(portable=True))[
                "unsupported"
            ]
    except KilnError:
        return False
