"""Eager PyTorch as the oracle: NumPy arrays in and out, and the model left as it was."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torchkiln.common.torch_tensors import to_array, to_tensor
from torchkiln.frontend.attributes import restoring_attributes
from torchkiln.frontend.branches import Condition
from torchkiln.frontend.dtypes import DTYPES, tensors_of
from torchkiln.frontend.export import Source, as_traced
from torchkiln.frontend.importer import OWN_MUTATIONS, changed_tensors, identity, stored_tensor
from torchkiln.frontend.patches import quiet_torch
from torchkiln.runtime.agreement import QUANTIZED_TOLERANCE, tolerance_for

SQUEEZES = tuple(getattr(torch.ops.aten.squeeze, name) for name in ("default", "dim", "dims"))
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


class Reference:
    """One entry point. `program` is its functional form, which says what it changes."""

    def __init__(self, source: Source, exported: ExportedProgram, program: ExportedProgram) -> None:
        self.source, self.exported, self.program = source, exported, program
        self.conditions: list[Condition] = []  # On sizes, for the graph to be the model.
        self.is_narrowed = False  # Whether the target computes int64 as int32.
        self._leaves, self._spec = pytree.tree_flatten(source.example)

    @property
    def example(self) -> list[np.ndarray] | None:
        if self.source.example is None:
            return None
        return [to_array(leaf) for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    @functools.cached_property
    def tolerances(self) -> list[float]:
        """For each result, by the roundings on the way to it."""
        graph, specs = self.program.graph, self.program.graph_signature
        results = list(zip(pytree.tree_leaves(graph.output_node().args), specs.output_specs))
        writers = {spec.target: node for node, spec in results if spec.kind in OWN_MUTATIONS}
        inputs = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs))
        limits: dict[Any, float] = {}
        for _ in range(2 if writers else 1):  # State carries one call's roundings to the next.
            for node in graph.nodes:
                sources = [x for x in node.all_input_nodes if tensors_of(x)]
                sources += [writers.get(inputs[node].target)] if node in inputs else []
                limits[node] = max([_own_tolerance(node), *(limits.get(x, 0) for x in sources)])
        ordered = sorted(results, key=lambda pair: pair[1].kind is OutputKind.USER_INPUT_MUTATION)
        tensors = (
            x for x, spec in ordered if isinstance(x, Node) and spec.kind not in OWN_MUTATIONS
        )
        return [limits[node] for node in tensors if tensors_of(node)]

    @property
    def is_quantized(self) -> bool:
        return any(
            "quantized_decomposed.quantize" in str(node.target) for node in self.program.graph.nodes
        )

    @contextlib.contextmanager
    def restoring_state(self) -> Iterator[None]:
        """Undo what calls in this block do to the model."""
        with restoring_attributes(self.source.model), self.restoring_buffers():
            yield

    @contextlib.contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        tensors = [stored_tensor(self.program, name) for name in changed_tensors(self.program)]
        saved = [tensor.clone() for tensor in tensors]
        model = self.source.model
        modules = model.modules() if isinstance(model, torch.nn.Module) else []
        bindings = [(module, dict(module._buffers)) for module in modules]
        try:
            yield
        finally:
            for tensor, values in zip(tensors, saved):
                tensor.copy_(values)
            for module, buffers in bindings:  # `self.total = self.total + x` binds a new tensor.
                module._buffers.update(buffers)

    def accepts(self, inputs: Sequence[np.ndarray]) -> bool:
        try:
            with self.restoring_state():
                self.run(inputs)
        except Exception:
            return False
        return True

    def graph_accepts(self, inputs: Sequence[np.ndarray]) -> bool:
        try:
            self.run_graph(inputs)
        except Exception:
            return False
        return True

    def changed_state(self) -> list[np.ndarray]:
        """As the model now holds it."""
        model = self.source.model
        bound = dict(model.named_buffers()) if isinstance(model, torch.nn.Module) else {}
        names = changed_tensors(self.program)
        return [to_array(bound.get(x, stored_tensor(self.program, x))).copy() for x in names]

    def graph_arguments(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        given, arguments = iter(inputs), []
        for spec in self.program.graph_signature.input_specs:
            if spec.kind is not InputKind.USER_INPUT:
                arguments.append(stored_tensor(self.program, spec.target))
            elif hasattr(spec.arg, "value"):
                arguments.append(spec.arg.value)
            else:
                arguments.append(to_tensor(np.array(next(given))))
        return arguments

    def run_graph(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What was traced, on any sizes: the outputs, the changed inputs, then the new state."""
        with quiet_torch(), torch.no_grad():
            traced, arguments = _AsTraced(self.program.graph_module), self.graph_arguments(inputs)
            values = pytree.tree_leaves(traced.run(*arguments, enable_io_processing=False))
        kinds = (spec.kind for spec in self.program.graph_signature.output_specs)
        places = [2 if x in OWN_MUTATIONS else x is OutputKind.USER_INPUT_MUTATION for x in kinds]
        ordered = (value for _, value in sorted(zip(places, values), key=lambda pair: pair[0]))
        return [to_array(value) for value in ordered if isinstance(value, torch.Tensor)]

    def run(self, inputs: Sequence[np.ndarray], *, f64: bool = False) -> list[np.ndarray]:
        """The outputs, then the inputs that the call changed."""
        return arrays_in(self.results(inputs, f64=f64))

    def has_traced_constants(self, results: Sequence[Any]) -> bool:
        """Whether the numbers, strings and Nones among `results` are those that were traced."""
        specs = self.program.graph_signature.output_specs
        outputs = (spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT)
        pairs = ((x.value, result) for x, result in zip(outputs, results) if hasattr(x, "value"))
        return all(repr(traced) == repr(result) for traced, result in pairs)

    def results(self, inputs: Sequence[np.ndarray], *, f64: bool = False) -> list[Any]:
        """As `run`, but unconverted, and with the outputs that are not tensors."""
        arrays = iter(inputs)
        leaves = [
            to_tensor(np.array(next(arrays))).to(leaf.device).requires_grad_(leaf.requires_grad)
            if isinstance(leaf, torch.Tensor)
            else copy.copy(leaf)
            for leaf in self._leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        # A model that takes gradients itself needs autograd.
        traces_gradients = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        with quiet_torch(), torch.set_grad_enabled(traces_gradients):
            model = self.source.model
            model = self.exported.module() if isinstance(model, ExportedProgram) else model
            with as_traced(model), self._in_double(model) if f64 else contextlib.nullcontext():
                result = model(*args, **kwargs)
        signature = self.program.graph_signature
        by_name = dict(zip(signature.user_inputs, leaves))
        changed = [by_name[name] for name in signature.user_inputs_to_mutate.values()]
        return [*pytree.tree_leaves(result), *changed]

    @contextlib.contextmanager
    def _in_double(self, model: torch.nn.Module) -> Iterator[None]:
        """A cache is written in place, so it is widened too, until `restoring_buffers` ends."""
        changed = {identity(stored_tensor(self.program, x)) for x in changed_tensors(self.program)}
        for module in model.modules() if model is self.source.model else ():
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and buffer.dtype in _NARROW and identity(buffer) in changed:
                    module._buffers[name] = buffer.double()
        with InDouble():
            yield


def arrays_in(results: Sequence[Any]) -> list[np.ndarray]:
    return [to_array(x).copy() for x in results if isinstance(x, torch.Tensor)]


class _AsTraced(Interpreter):
    def run_node(self, node: Node) -> Any:
        if node.target not in SQUEEZES:
            return super().run_node(node)
        # Only the axes that were 1 while tracing, whatever the others are now.
        before, after = (x.meta["val"].shape for x in (node.args[0], node))
        kept = iter(zip(map(str, before), self.env[node.args[0]].shape))
        shape = [next(size for name, size in kept if name == str(wanted)) for wanted in after]
        return self.env[node.args[0]].reshape(shape)


def _own_tolerance(node: Node) -> float:
    """An input, a weight or a view of one is exact, whatever its dtype."""
    if "quantized_decomposed.quantize" in str(node.target):
        return QUANTIZED_TOLERANCE
    if node.op != "call_function" or getattr(node.target, "is_view", False):
        return 0
    return tolerance_for(DTYPES[x.dtype].name for x in tensors_of(node) if x.dtype in DTYPES)


class InDouble(TorchDispatchMode):
    """Runs every op in f64, without a converted copy of the model."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
                return value.double()
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

        if func is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if not func.is_view and not func._schema.is_mutable:
            args, kwargs = pytree.tree_map(widen, (args, kwargs))
        return func(*args, **(kwargs or {}))
