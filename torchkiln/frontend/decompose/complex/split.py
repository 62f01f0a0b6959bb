"""Replacing a graph's complex ops by functions of real tensors, for the next trace to inline."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import SequenceKey
from torchkiln.frontend.decompose.complex import arithmetic, fft
from torchkiln.frontend.decompose.complex.arithmetic import Pair
from torchkiln.frontend.decompose.legality import schema_name
from torchkiln.frontend.dtypes import all_nodes, tensors_of
from torchkiln.ir.locations import IllegalOp

aten = torch.ops.aten

_RULES = arithmetic.GUARDS | fft.GUARDS
_ASSERTIONS = (aten._assert_tensor_metadata.default,)
# PyTorch would express these as writes into complex memory.
KEPT_WHOLE = frozenset({"aten.complex", "aten.polar"})


def _is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for tensor in tensors_of(node))


def _touches_complex(node: Node) -> bool:
    return node.op == "call_function" and any(map(_is_complex, [node, *node.all_input_nodes]))


def _rule_for(node: Node) -> Callable[..., Any] | None:
    if node.target is aten.view.dtype:
        return None
    return _RULES.get(getattr(node.target, "overloadpacket", None))


def illegal_complex_ops(module: GraphModule) -> Iterator[IllegalOp]:
    for node in all_nodes(module):
        is_plumbing = node.target in (operator.getitem, aten.sym_size.int, *_ASSERTIONS)
        if _touches_complex(node) and not is_plumbing and not _rule_for(node):
            reason = "it takes no complex numbers; apply it to .real and .imag"
            line = frames.spell(frames.frame_of_node(node))
            yield IllegalOp(schema_name(node.target), line, reason)
    for node in filter(_is_complex, module.graph.output_node().all_input_nodes):
        reason = "a result cannot be complex; return torch.view_as_real of it"
        yield IllegalOp(schema_name(node.target), frames.spell(frames.frame_of_node(node)), reason)


def _on_pairs(rule: Callable[..., Any], node: Node) -> Callable[..., Any]:
    """Wraps the rule for a complex op. A complex value travels as a plain list of two tensors."""
    call, made = (node.args, node.kwargs), tensors_of(node)[0].dtype

    def on_pairs(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _paired(call, (args, kwargs))
        return _as_lists(rule(*args, **kwargs), made.to_real())

    return on_pairs


def _paired(written: Any, given: Any) -> Any:
    if isinstance(written, Node):
        return Pair(*given) if _is_complex(written) else given
    if isinstance(written, dict):
        return {name: _paired(written[name], given[name]) for name in written}
    return [*map(_paired, written, given)] if isinstance(written, list | tuple) else given


def _as_lists(result: Any, dtype: torch.dtype) -> Any:
    if isinstance(result, list | tuple):
        return [_as_lists(part, dtype) for part in result]
    return result.to(dtype)


def _as_reals(x: torch.Tensor) -> list[torch.Tensor]:
    return list(torch.view_as_real(x.resolve_conj()).unbind(-1))


def split_complex(module: GraphModule) -> bool:
    """Returns whether there was anything to split."""
    nodes = [node for node in all_nodes(module) if _touches_complex(node)]
    stored = [x for x in module.graph.find_nodes(op="placeholder") if _is_complex(x) and x.users]
    for node in nodes:
        if node.target in _ASSERTIONS:
            node.graph.erase_node(node)
        elif node.target is aten.sym_size.int:
            node.update_arg(0, _after(node.args[0], operator.getitem, 0))
        elif rule := _rule_for(node):
            node.target = _on_pairs(rule, node)
            if _is_complex(node) and (sizes := node.meta.get("unbacked_bindings")):
                node.meta["unbacked_bindings"] = {x: (SequenceKey(0), *sizes[x]) for x in sizes}
    for node in stored:  # Constants, so that this folds.
        parts = _after(node, _as_reals)
        node.replace_all_uses_with(parts, lambda user, own=parts: user is not own)
    return bool(nodes)


def _after(node: Node, target: Callable[..., Any], *more: Any) -> Node:
    last = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    with node.graph.inserting_after(last):
        made = node.graph.call_function(target, (node, *more))
    made.meta["val"] = node.meta["val"]
    return made
