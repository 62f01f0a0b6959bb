"""Decomposing a program one op at a time, so that a layer that repeats is traced once.

`run_decompositions` traces the whole graph again, twice. It is still needed for the programs in
which an op cannot be understood alone, such as those that write through a view.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from torchkiln.frontend.compat.private import (
    DispatchKey,
    FakeTensor,
    FunctionalTensorMode,
    HigherOrderOperator,
    LazyGraphModule,
    OpOverload,
    detect_fake_mode,
    dispatch_functionalize,
    enable_python_dispatcher,
    has_data_mutation,
    ignore_backend_decomps,
    override_composite_implicit_decomp,
    split_decomp_table_to_cia_and_python_decomp,
)
from torchkiln.frontend.decompose.aliasing import private_writes
from torchkiln.frontend.dtypes import tensors_of

Table = Mapping[Any, Callable[..., Any]]

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_SOURCE_LINE = ("custom", "stack_trace")
_ASSERTIONS = (torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range.default)


class _NotAlone(Exception):
    """An op does more than make its results from its operands."""


def decompose_op_by_op(program: ExportedProgram, table: Table) -> ExportedProgram | None:
    """Returns what `program.run_decompositions(table)` gives, or None if only that can do it."""
    nodes = list(program.graph.nodes)
    mode = detect_fake_mode([node.meta.get("val") for node in nodes])
    if not mode or program.graph_signature.backward_signature or not all(map(_is_plain, nodes)):
        return None
    if (writes := private_writes(program)) is None:
        return None
    composites, others = split_decomp_table_to_cia_and_python_decomp(dict(table))
    composites = {op: f for op, f in composites.items() if not _is_own_definition(op, f)}
    rewriter = _Rewriter(others, kept=composites.keys() - table.keys())
    try:
        with (
            mode,
            ignore_backend_decomps(),
            override_composite_implicit_decomp(composites),
            enable_python_dispatcher(),
            torch.no_grad(),
        ):
            for node in nodes[:-1]:
                rewriter.add(node, is_write=node in writes.nodes)
    except Exception:  # The whole trace does better, or else says what is wrong.
        return None
    finally:
        if mode.shape_env:
            mode.shape_env.pending_fresh_unbacked_symbols.clear()
    return rewriter.finish(program, writes.buffers)


def _is_own_definition(op: Any, function: Any) -> bool:
    """Returns whether `function` is the op's own composite kernel.

    That runs anyway, and overriding hundreds of them takes long.
    """
    in_python = op.py_kernels.get(DispatchKey.CompositeImplicitAutograd)
    return function is in_python or getattr(function, "keywords", {}).get("kernel") is op


def _is_plain(node: Node) -> bool:
    if _needs_values(node):
        return False
    if node.op == "placeholder":
        return type(node.meta.get("val")) in (FakeTensor, bool, int, float, str, type(None))
    if node.target is operator.getitem:
        return isinstance(node.args[0].meta.get("val"), list | tuple)
    if isinstance(node.target, OpOverload):
        return "as_strided" not in node.target.name()  # It reads the memory behind a view.
    return node.op != "get_attr" and not isinstance(node.target, HigherOrderOperator)


def _described(value: Any) -> Any:
    """Returns all that a decomposition can see of an operand."""
    if isinstance(value, torch.Tensor):
        sizes = map(_described, (*value.shape, *value.stride(), value.storage_offset()))
        return value.dtype, value.device, value.layout, id(value.constant), *sizes
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return type(value), value.node.expr
    if isinstance(value, float):
        return float, value, math.copysign(1, value)
    return repr(value) if isinstance(value, complex) else (type(value), value)


def _is_about_memory(condition: Any) -> bool:
    """Returns whether an assertion concerns only a slice's offset in memory.

    With no data-dependent op in the graph, that is all that an unbacked symbol can be.
    """
    return isinstance(condition, Node) and has_free_unbacked_symbols(condition.meta["val"])


class _Rewriter:
    def __init__(self, table: Table, kept: Set[Any]) -> None:
        """`kept` are the composite ops that stay whole."""
        self._table, self._kept, self._graph = table, kept, Graph()
        self._new: dict[Node, Any] = {}  # For an op with several results, a list of nodes.
        self._traces: dict[Hashable, Graph] = {}

    def add(self, node: Node, *, is_write: bool) -> None:
        value = node.meta.get("val")
        is_number = isinstance(value, _NUMBERS)
        if node.target is operator.getitem:
            self._new[node] = self._new[node.args[0]][node.args[1]]
        elif node.op == "placeholder":
            self._new[node] = self._graph.node_copy(node)
            self._new[node].name = node.name  # FX would respell a name such as `input`.
        elif node.target in _ASSERTIONS and _is_about_memory(node.args[0]):
            pass
        elif is_number or node.target in _ASSERTIONS:
            self._new[node] = self._graph.node_copy(node, self._new.__getitem__)
        elif node.target is not torch.ops.aten._assert_tensor_metadata.default:
            self._new[node] = self._expand(node, is_write)

    def _expand(self, node: Node, is_write: bool) -> Any:
        call = map_arg((node.args, node.kwargs), self._new.__getitem__)
        operands: dict[Node, int] = {}

        def describe(leaf: Any) -> Hashable:
            if not isinstance(leaf, Node):
                return _described(leaf)
            return operands.setdefault(leaf, len(operands)), _described(leaf.meta["val"])

        key = node.target, map_aggregate(call, describe)
        if key not in self._traces:
            make = self._call if self._stays(node) else partial(self._trace, is_write=is_write)
            self._traces[key] = _checked(make(node.target, call, list(operands)))
        *steps, output = self._traces[key].nodes
        copies = dict(zip(steps, operands))
        line = {name: node.meta[name] for name in _SOURCE_LINE if name in node.meta}
        for step in steps[len(operands) :]:
            arguments = map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = self._graph.create_node("call_function", step.target, *arguments)
            copies[step].meta.update(line, val=step.meta.get("val"))
        return map_arg(output.args[0], copies.__getitem__)

    def _stays(self, node: Node) -> bool:
        op = node.target
        if not isinstance(op, OpOverload) or not isinstance(node.meta["val"], FakeTensor):
            return False
        is_plain = op.namespace == "aten" and not (op._schema.is_mutable or op._can_decompose())
        return op in self._kept or (is_plain and op not in self._table)

    def _call(self, target: Any, call: Any, operands: Sequence[Node]) -> Graph:
        """Does what `_trace` does for an op that stays as it is, in a tenth of the time."""
        graph = Graph()
        inputs = {operand: graph.placeholder(operand.name) for operand in operands}
        step = graph.call_function(target, *map_arg(call, inputs.__getitem__))
        args, kwargs = map_arg(call, lambda operand: operand.meta["val"])
        step.meta["val"] = target(*args, **kwargs)
        graph.output(step)
        return graph

    def _trace(self, target: Any, call: Any, operands: Sequence[Node], is_write: bool) -> Graph:
        def run(*values: Any) -> Any:
            args, kwargs = map_arg(call, dict(zip(operands, values)).__getitem__)
            result = (
                target(args[0].clone(), *args[1:], **kwargs)
                if is_write
                else target(*args, **kwargs)
            )
            tensors = (x for x in values if isinstance(x, torch.Tensor))
            if any(has_data_mutation(x.elem) for x in tensors):
                raise _NotAlone  # Batch norm's schema does not admit to this.
            return result

        # Each operand is an object of its own, or the tracer would take two for one.
        values = [x.meta["val"] for x in operands]
        values = [x.detach() if isinstance(x, torch.Tensor) else x for x in values]
        functional = dispatch_functionalize(run, FunctionalTensorMode(export=True))
        return make_fx(functional, decomposition_table=self._table)(*values).graph

    def finish(self, program: ExportedProgram, buffers: Mapping[str, Node]) -> ExportedProgram:
        """Returns the new program.

        `buffers` are those that it changes, each with its last write.
        """
        old = program.graph_signature
        specs = [
            OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(self._new[write].name), name)
            for name, write in buffers.items()
        ]
        results = map_arg(program.graph.output_node().args[0], self._new.__getitem__)
        for spec, result in zip(old.output_specs, results, strict=True):
            name = result.name if isinstance(result, Node) else spec.arg.name
            specs.append(dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=name)))
        self._graph.output((*map(self._new.__getitem__, buffers.values()), *results))
        self._graph.eliminate_dead_code()
        module = LazyGraphModule(torch.nn.Module(), self._graph)  # Its Python is never called.
        return program._update(module, ExportGraphSignature(list(old.input_specs), specs))


def _needs_values(node: Node) -> bool:
    """Returns whether the op makes an unbacked symbol, which no other op may share."""
    if tensors := tensors_of(node):
        return has_free_unbacked_symbols([size for tensor in tensors for size in tensor.shape])
    return torch.Tag.data_dependent_output in getattr(node.target, "tags", ())


def _checked(graph: Graph) -> Graph:
    if any(step.op == "get_attr" or _needs_values(step) for step in graph.nodes):
        raise _NotAlone
    return graph
