"""Writes through views that a functional graph would get wrong."""

import copy
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import OpOverload, pytree
from torchkiln.frontend.decompose.legality import schema_name
from torchkiln.frontend.dtypes import tensors_of
from torchkiln.frontend.size_conditions import Condition, expression_of
from torchkiln.ir.locations import IllegalOp, refusal

_MAY_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as", "to")
_EXPANDING = ("broadcast_tensors", "broadcast_to", "expand", "expand_as", "meshgrid")


def _storages(node: Node) -> set[Hashable]:
    strided = (x for x in tensors_of(node) if x.layout is torch.strided)
    return {StorageWeakRef(x.untyped_storage()) for x in strided}


def _writes(nodes: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    """Yields each tensor that is written to, and the position of the op that does it."""
    for time, node in enumerate(nodes):
        formals = node.target._schema.arguments if _name(node) else ()
        given = dict(zip((formal.name for formal in formals), node.args)) | node.kwargs
        for formal in formals:
            if formal.alias_info and formal.alias_info.is_write:
                leaves = pytree.tree_leaves(given.get(formal.name))
                yield from ((time, leaf) for leaf in leaves if isinstance(leaf, Node))


def _name(node: Node) -> str | None:
    is_op = isinstance(node.target, OpOverload)
    return node.target.overloadpacket.__name__ if is_op else None


class Writes(NamedTuple):
    nodes: set[Node]
    buffers: dict[str, Node]  # The last write to each.


def private_writes(program: ExportedProgram) -> Writes | None:
    """Returns the ops that work in place, if each could as well work on a copy of its first
    operand.
    """
    nodes = list(program.graph.nodes)
    writes, found = list(_writes(nodes)), Writes(set(), {})
    times = {node: time for time, node in enumerate(nodes)}
    sharing: dict[Hashable, list[Node]] = {}
    for node in nodes if writes else ():
        for storage in _storages(node):
            sharing.setdefault(storage, []).append(node)
    for time, target in writes:
        write, storages = nodes[time], _storages(target)
        if write.args[:1] != (target,) or len(storages) != 1 or write in found.nodes:
            return None
        first, *others = family = sharing[storages.pop()]
        is_whole = target is first or target in found.nodes
        earlier = (node for node in family if times[node] < time)
        if not is_whole or any(times[user] > time for node in earlier for user in node.users):
            return None
        if first.op == "placeholder":
            buffer = program.graph_signature.inputs_to_buffers.get(first.name)
            is_tied = any(node.op == "placeholder" for node in others)
            if buffer is None or is_tied or torch.Tag.inplace_view in write.target.tags:
                return None
            found.buffers[buffer] = write
        found.nodes.add(write)
    return found


def _written_expansions(graph: Graph) -> list[Node]:
    found: dict[Node, None] = {}
    for _, view in _writes(list(graph.nodes)):
        while view.all_input_nodes and _storages(view) & _storages(view.all_input_nodes[0]):
            found |= {view: None} if _name(view) in _EXPANDING else {}
            view = view.all_input_nodes[0]
    return list(found)


def without_written_expansions(program: ExportedProgram) -> ExportedProgram:
    """Turns a written `expand` that repeats nothing into a plain view, and refuses any other.

    PyTorch would add such a write's differences to the original, which loses its value.
    """
    if not _written_expansions(program.graph):
        return program
    graph, illegal_ops = copy.deepcopy(program.graph), []
    for node in _written_expansions(graph):
        source, result = node.all_input_nodes[0], node.meta["val"]
        if not (
            isinstance(result, torch.Tensor)
            and statically_known_true(result.numel() == source.meta["val"].numel())
        ):
            line = frames.spell(frames.frame_of_node(node))
            reason = "its result is written to, and repeats its input's memory; call .clone() on it"
            illegal_ops.append(IllegalOp(schema_name(node.target), line, reason))
            continue
        added = [None] * (result.dim() - source.meta["val"].dim())
        node.target, node.args, node.kwargs = operator.getitem, (source, (*added, ...)), {}
    if illegal_ops:
        raise refusal(illegal_ops, "any target")
    return program._update(GraphModule(program.graph_module, graph), program.graph_signature)


def _may_copy(node: Node) -> bool:
    return _name(node) in _MAY_COPY and node.meta["val"].dtype == node.args[0].meta["val"].dtype


def aliasing_conditions(program: ExportedProgram) -> Iterator[Condition]:
    """Yields the conditions on sizes under which the graph aliases memory as eager does.

    `reshape` and `contiguous` copy only if they must. A write to one side then shows on the other
    at some sizes, and the graph holds just one case.
    """
    nodes = list(program.graph.nodes)
    writes = [(time, x) for time, target in _writes(nodes) for x in _storages(target)]
    doubtful = [(time, node) for time, node in enumerate(nodes) if writes and _may_copy(node)]
    if not doubtful:
        return
    last_read = {
        x: time
        for time, node in enumerate(nodes)
        for source in node.all_input_nodes
        for x in _storages(source)
    }
    for placeholder in program.graph.find_nodes(op="placeholder"):  # The caller sees these.
        last_read |= dict.fromkeys(_storages(placeholder), len(nodes))
    origin: dict[Hashable, Hashable] = {}  # Of each copy, if nothing had been copied.
    for _, node in doubtful:
        for old, new in zip(_storages(node.args[0]), _storages(node)):
            origin.setdefault(new, origin.setdefault(old, old))
    for made, node in doubtful:
        (own,), is_view = _storages(node), _storages(node) == _storages(node.args[0])
        family = {x for x in origin if origin[x] == origin[own]}
        if any(
            is_view or any(last_read.get(other, 0) >= time for other in family - {written})
            for time, written in writes
            if time > made and written in family
        ):
            line = frames.spell(frames.frame_of_node(node))
            yield from (Condition(x, line) for x in _same_choice(node.args[0].meta["val"], is_view))


def _same_choice(tensor: torch.Tensor, is_view: bool) -> Iterator[sympy.Basic]:
    """Yields conditions under which a reshape makes the same choice between a view and a copy.

    That choice rests on which axes have one element, and which follow each other in memory.
    """
    axes = [(n, step) for n, step in zip(tensor.shape, tensor.stride()) if expression_of(n) != 1]
    for size, _ in () if is_view else axes:
        yield sympy.Ne(expression_of(size), 1)
    for (_, outer), (size, inner) in itertools.pairwise(axes):
        gap = outer - size * inner
        if isinstance(gap, torch.SymInt) and (gap.node.hint == 0) == is_view:
            yield (sympy.Eq if is_view else sympy.Ne)(expression_of(gap), 0)
