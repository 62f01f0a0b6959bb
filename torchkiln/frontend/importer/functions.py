"""Importing exported programs as the functions of one module, and describing how to call them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.signature import Parameter, Signature, TensorSpec, Tree, distinct_names
from torchkiln.frontend.compat.private import pytree
from torchkiln.frontend.export.capture import refusal_of_meta
from torchkiln.frontend.importer import trees
from torchkiln.frontend.importer.constants import fold_constants
from torchkiln.frontend.importer.graph import GraphImporter, type_of
from torchkiln.frontend.importer.state import first_value, set_rows
from torchkiln.frontend.importer.symbols import Inexpressible, Symbols
from torchkiln.frontend.size_conditions import Condition
from torchkiln.frontend.sources.source import Source
from torchkiln.ir.builder import create
from torchkiln.ir.locations import IllegalOp
from torchkiln.ir.program import Program, current_program, update_function_type
from torchkiln.ir.tensor import TensorType, record_shapes

OWN_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def stored_tensor(program: ExportedProgram, name: str) -> torch.Tensor:
    """Returns a parameter, buffer or constant.

    Buffers that are not persistent count as constants.
    """
    tensor = program.state_dict.get(name)
    tensor = program.constants[name] if tensor is None else tensor
    if tensor.is_meta:
        raise refusal_of_meta(name)
    return tensor.detach()


def changed_tensors(program: ExportedProgram) -> list[str]:
    specs = program.graph_signature.output_specs
    return [spec.target for spec in specs if spec.kind in OWN_MUTATIONS]


def identity(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def import_programs(
    imported: Program,
    sources: Mapping[str, Source],
    programs: Mapping[str, ExportedProgram],
    conditions: Mapping[str, Sequence[Condition]],
    probes: Sequence[Node] = (),
) -> list[IllegalOp]:
    """Adds a function to `imported` for each program, and returns the ops that it cannot import.

    `probes` take the place of a function's results.
    """
    illegal_ops: list[IllegalOp] = []
    state: dict[Hashable, int] = {}
    rows = {identity(x): count for source in sources.values() for x, count in source.state_rows}
    for program in programs.values():
        for name in changed_tensors(program):
            tensor = stored_tensor(program, name)
            if state.setdefault(identity(tensor), len(state)) == len(imported.interface.state):
                imported.interface.state.append(
                    (name, first_value(tensor, rows.get(identity(tensor))))
                )
    imported.interface.keeps_floats = {
        name for name, source in sources.items() if source.keeps_floats
    }
    for name in sorted(programs, key=lambda name: name != "main"):
        program = programs[name]
        function = _Function(name, sources[name], program, state)
        try:
            illegal_ops += function.build(conditions[name], probes)
        except Inexpressible as error:
            raise KilnError(f"cannot compile the inputs or outputs of '{name}': {error}.") from None
        imported.interface.signatures.append(function.signature)
        imported.interface.caches.update(
            function.signature.state if sources[name].state_is_cache else ()
        )
    return illegal_ops


def _spec(name: str, type: TensorType) -> TensorSpec:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return TensorSpec(name, list(shape), type.dtype.name)


class _Function:
    def __init__(
        self, name: str, source: Source, program: ExportedProgram, state: dict[Hashable, int]
    ) -> None:
        self._source, self._program, self._module_state = source, program, state
        self._symbols = Symbols(current_program().sizes.examples)
        self._inputs: list[Node] = []
        self._state: list[tuple[Node, int]] = []
        self._weights: dict[Node, Any] = {}
        self.signature = Signature(name, [], {}, [], [])

    def build(self, conditions: Sequence[Condition], probes: Sequence[Node]) -> list[IllegalOp]:
        program, signature = self._program, self.signature
        placeholders = zip(
            program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
        )
        leaves = [leaf for node, spec in placeholders if (leaf := self._sort_input(node, spec))]
        examples = [node.meta["val"] for node in self._inputs]
        self._symbols.find(program, examples, self._source.dimensions())
        self._symbols.find_unbacked(program.graph_module)
        arguments = self._inputs + [node for node, _ in self._state]
        types = [type_of(node.meta["val"], self._symbols) for node in arguments]
        self._describe_inputs(leaves, types)

        with ir.InsertionPoint(current_program().module.body):
            function = create("func.func", [], [], 1, sym_name=signature.name)
        record_shapes(function, [type.shape for type in types])
        block = function.regions[0].blocks.append(*(type.torch for type in types))
        graph = GraphImporter(block, self._symbols, fold_constants(program.graph, self._weights))
        for node, value in zip(arguments, block.arguments):
            graph.bind_node_value(node, value)
        with ir.InsertionPoint(block):
            for node in program.graph.nodes:
                if node not in arguments:
                    graph.import_node(node)
            returned = (
                graph.survivors()
                if graph.illegal_ops
                else self._describe_probes(probes) or self._describe_outputs()
            )
            results = [graph.resolve_node_value(node) for node in returned]
            create("func.return", results)
        update_function_type(function)
        guards = {
            guard.condition: guard for guard in self._symbols.guards(conditions) + graph.guards
        }
        signature.symbols, signature.rules = self._symbols.found, list(guards.values())
        return graph.illegal_ops

    def _sort_input(self, node: Node, spec: InputSpec) -> Tree | None:
        """Files a placeholder as an input, state or a weight. Returns a user input's tree."""
        value = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            self._inputs.append(node)
            return {"tensor": len(self._inputs) - 1}
        if spec.kind is InputKind.USER_INPUT and hasattr(spec.arg, "value"):
            self._weights[node] = spec.arg.value
            return trees.constant(spec.arg.value)
        if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            what = "a dynamic number" if isinstance(value, torch.SymInt) else "a custom object"
            raise KilnError(f"'{spec.target or node.name}' is {what}. Use a tensor instead.")
        tensor = stored_tensor(self._program, spec.target)
        if (position := self._module_state.get(identity(tensor))) is not None:
            if (shape := current_program().interface.state[position][1].shape) != tensor.shape:
                set_rows(node, shape[0])
            self._state.append((node, position))
            self.signature.state.append(position)
        else:
            self._weights[node] = tensor.cpu()
        return None

    def _describe_inputs(self, leaves: list[Tree], types: list[TensorType]) -> None:
        call = self._program.module_call_graph[0].signature
        args, kwargs = trees.describe(call.in_spec, iter(leaves))["tuple"]
        names = list(call.forward_arg_names or [])
        names += [f"arg{position}" for position in range(len(names), len(args["tuple"]))]
        parameters = [Parameter(name, tree) for name, tree in zip(names, args["tuple"])]
        parameters += [
            Parameter(name, tree, self._source.fills.get(name)) for name, tree in kwargs["dict"]
        ]
        paths = dict(
            path for item in parameters for path in trees.tensor_paths(item.tree, item.name)
        )
        self.signature.parameters = parameters
        names = distinct_names([paths[i] for i in range(len(self._inputs))])
        self.signature.inputs = list(map(_spec, names, types))

    def _describe_probes(self, probes: Sequence[Node]) -> list[Node]:
        self.signature.outputs = [
            _spec(node.name, type_of(node.meta["val"], self._symbols)) for node in probes
        ]
        return list(probes)

    def _describe_outputs(self) -> list[Node]:
        """Returns the nodes that the function returns, in the order that `Signature` gives."""
        program, signature = self._program, self.signature
        outputs: list[Node] = []
        changed_inputs: list[Node] = []
        changed_state: list[Node] = []
        leaves: list[Tree] = []
        values = pytree.tree_leaves(program.graph.output_node().args)
        for value, spec in zip(values, program.graph_signature.output_specs):
            known = value.meta["val"] if isinstance(value, Node) else value
            if spec.kind in OWN_MUTATIONS:
                changed_state.append(value)
                position = self._module_state[identity(stored_tensor(program, spec.target))]
                signature.changed_state.append(position)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                changed_inputs.append(value)
                signature.changed_inputs.append([n.name for n in self._inputs].index(spec.target))
            elif isinstance(known, torch.Tensor):
                leaves.append({"tensor": len(outputs)})
                outputs.append(value)
            elif isinstance(known, torch.SymInt | torch.SymFloat | torch.SymBool):
                if has_free_unbacked_symbols(known):
                    raise Inexpressible(
                        "it returns a Python number that depends on values; return a tensor"
                    )
                leaves.append({"size": self._symbols.text(known.node.expr)})
            else:
                leaves.append(trees.constant(known))
        # Gradients in a joint forward and backward program follow the model's own results.
        remaining = iter(leaves)
        result = trees.describe(program.call_spec.out_spec, remaining)
        extra = list(remaining)
        signature.result = {"tuple": [result, *extra]} if extra else result
        paths = dict(
            trees.tensor_paths(signature.result, "" if "dict" in signature.result else "output")
        )
        names = distinct_names([paths[position] for position in range(len(outputs))])
        types = [type_of(node.meta["val"], self._symbols) for node in outputs]
        signature.outputs = list(map(_spec, names, types))
        return outputs + changed_inputs + changed_state
