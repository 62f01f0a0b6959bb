"""Eager PyTorch as the oracle: NumPy arrays in and out, and the model left as it was."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from torchkiln.common.torch_tensors import to_array, to_tensor
from torchkiln.frontend.compat.private import OpOverload, pytree, unsafe_preserve_version_counter
from torchkiln.frontend.compat.quiet import one_at_a_time, quiet_torch
from torchkiln.frontend.dtypes import DTYPES, all_nodes, tensors_of
from torchkiln.frontend.export.attributes import restoring_attributes
from torchkiln.frontend.export.capture import as_traced
from torchkiln.frontend.float64 import NARROW, InDouble
from torchkiln.frontend.importer.functions import (
    OWN_MUTATIONS,
    changed_tensors,
    identity,
    stored_tensor,
)
from torchkiln.frontend.size_conditions import Condition
from torchkiln.frontend.sources.source import Source
from torchkiln.verify.graph_interpreter import WHILE_LOOP, Body, Endless, Execution, bodies_of
from torchkiln.verify.isolation import in_child
from torchkiln.verify.tolerance import QUANTIZED_TOLERANCE, tolerance_for

Arrays = list[np.ndarray]
_Result = TypeVar("_Result")

# Ops that may trust their operands' values, and read or write wherever those point.
_CHECKED_NAMESPACES = ("aten", "kiln", "prims", "quantized_decomposed")
_UNCHECKED_WORDS = ("_unsafe_index", "embedding_bag", "segment_reduce", "unpool")
_PATIENCE = 20  # A trial may take this many times the example's turns, or its CPU time.
_SPARE_TURNS, _SPARE_SECONDS = 1000, 5


class Reference:
    """Runs one entry point in eager.

    `program` is its functional form, which says what it changes.
    """

    def __init__(self, source: Source, exported: ExportedProgram, program: ExportedProgram) -> None:
        self.source, self.exported, self.program = source, exported, program
        self.conditions: list[Condition] = []  # On sizes, for the graph to be the model.
        self.is_narrowed = False  # Whether the target computes int64 as int32.
        self.nonempty: set[tuple[int, int]] = set()  # The input axes that eager refuses at size 0.
        self.bounds: dict[int, tuple[float, float]] = {}  # By input, the calibrated range.
        self._leaves, self._spec = pytree.tree_flatten(source.example)

    @property
    def example(self) -> list[np.ndarray] | None:
        if self.source.example is None:
            return None
        arrays = [to_array(leaf) for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        return self.within_bounds(arrays) if self.source.is_made_up else arrays

    def within_bounds(self, inputs: Arrays) -> Arrays:
        return [
            np.asarray(x.clip(*self.bounds[i]), x.dtype) if i in self.bounds else x
            for i, x in enumerate(self.source.repair(inputs))
        ]

    @functools.cached_property
    def tolerances(self) -> list[float]:
        """The tolerance for each result, by the roundings on the way to it."""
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
        """Undoes what calls in this block do to the model."""
        with one_at_a_time(), restoring_attributes(self.source.model), self.restoring_buffers():
            yield

    @contextlib.contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        tensors = [stored_tensor(self.program, name) for name in changed_tensors(self.program)]
        saved = [tensor.clone() for tensor in tensors]
        model = self.source.model
        modules = model.modules() if isinstance(model, torch.nn.Module) else []
        bindings = [(module, dict(module._buffers)) for module in modules]
        parameters = model.parameters() if self._takes_gradients and bindings else ()
        gradients = [(parameter, parameter.grad) for parameter in parameters]
        # A backward pass that is yet to run would take any write for a change.
        with unsafe_preserve_version_counter(tuple(x for x in tensors if not x.is_inference())):
            try:
                for parameter, _ in gradients:
                    parameter.grad = None
                yield
            finally:
                for tensor, values in zip(tensors, saved):
                    tensor.copy_(values)
                for module, buffers in bindings:  # `self.total = self.total + x` binds a new one.
                    module._buffers.update(buffers)
                for parameter, gradient in gradients:
                    parameter.grad = gradient

    @property
    def _takes_gradients(self) -> bool:
        return any(getattr(leaf, "requires_grad", False) for leaf in self._leaves)

    @functools.cached_property
    def bodies(self) -> dict[Body, str]:
        """The sides of its branches and the bodies of its loops."""
        return bodies_of(self.program.graph_module)

    def execute(self, inputs: Arrays, calls: int = 1, most_turns: float = math.inf) -> Execution:
        """Runs the graph `calls` times in a row, to see where it goes."""
        module, specs = self.program.graph_module, self.program.graph_signature
        execution, arguments = Execution(module, most_turns), self.graph_arguments(inputs)
        places = {spec.target: place for place, spec in enumerate(specs.input_specs)}
        with quiet_torch(), torch.no_grad():
            for _ in range(calls):
                results = pytree.tree_leaves(execution.run(module, *arguments))
                for spec, result in zip(specs.output_specs, results):
                    if spec.kind in OWN_MUTATIONS:
                        arguments[places[spec.target]] = result
        return execution

    @functools.cached_property
    def _most_turns(self) -> int | None:
        """The most loop iterations that a trial may take, or None if no loop could go on for
        ever.
        """
        if not any(x.target is WHILE_LOOP for x in all_nodes(self.program.graph_module)):
            return None
        return _SPARE_TURNS + _PATIENCE * self.execute(self.example or []).turns

    @functools.cached_property
    def trusts_its_inputs(self) -> bool:
        """Whether eager may answer invalid values with whatever is in memory, or crash on them."""
        ops = (node.target for node in all_nodes(self.exported.graph_module))
        return any(_is_unchecked(op) for op in ops if isinstance(op, OpOverload))

    @functools.cached_property
    def _most_seconds(self) -> float | None:
        """The time that a trial may take, or None if no values can make one of the ops crash or
        hang.
        """
        if not self.trusts_its_inputs:
            return None
        start = time.process_time()
        with self.restoring_state():
            self.run(self.example or [])
        return _SPARE_SECONDS + _PATIENCE * (time.process_time() - start)

    def trial(self, inputs: Arrays, function: Callable[[], _Result]) -> _Result | None:
        """Calls `function`, which runs the model on inputs that we made, and returns its result.

        None if the model refuses them, or if they would crash it or keep it from ending.
        """

        def screened() -> _Result:
            if most_turns is not None:
                try:
                    self.execute(inputs, most_turns=most_turns)
                except Endless:
                    raise
                except Exception:
                    pass  # Whether the inputs are valid is for the model itself to say.
            with self.restoring_state():
                return function()

        try:
            most_turns, seconds = self._most_turns, self._most_seconds
            return screened() if seconds is None else in_child(screened, seconds)
        except Exception:
            return None

    def accepts(self, inputs: Arrays) -> bool:
        return self.trial(inputs, lambda: self.run(inputs)) is not None

    def graph_accepts(self, inputs: Arrays) -> bool:
        return self.trial(inputs, lambda: self.run_graph(inputs)) is not None

    def changed_state(self) -> list[np.ndarray]:
        """Returns the state as the model now holds it."""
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
        """Runs the traced graph, on any sizes.

        Returns the outputs, the changed inputs, then the new state.
        """
        with quiet_torch(), torch.no_grad():
            module, arguments = self.program.graph_module, self.graph_arguments(inputs)
            values = pytree.tree_leaves(Execution(module).run(module, *arguments))
        kinds = (spec.kind for spec in self.program.graph_signature.output_specs)
        places = [2 if x in OWN_MUTATIONS else x is OutputKind.USER_INPUT_MUTATION for x in kinds]
        ordered = (value for _, value in sorted(zip(places, values), key=lambda pair: pair[0]))
        return [to_array(value) for value in ordered if isinstance(value, torch.Tensor)]

    def run(self, inputs: Sequence[np.ndarray], *, f64: bool = False) -> list[np.ndarray]:
        """Runs the model. Returns the outputs, then the inputs that the call changed."""
        return arrays_in(self.results(inputs, f64=f64))

    def has_traced_constants(self, results: Sequence[Any]) -> bool:
        """Returns whether the numbers, strings and Nones among `results` are those that were
        traced.
        """
        specs = self.program.graph_signature.output_specs
        outputs = (spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT)
        pairs = ((x.value, result) for x, result in zip(outputs, results) if hasattr(x, "value"))
        return all(repr(traced) == repr(result) for traced, result in pairs)

    def results(self, inputs: Sequence[np.ndarray], *, f64: bool = False) -> list[Any]:
        """Returns what `run` does, but unconverted, and with the outputs that are not tensors."""
        arrays = iter(inputs)
        leaves = [
            to_tensor(np.array(next(arrays))).to(leaf.device).requires_grad_(leaf.requires_grad)
            if isinstance(leaf, torch.Tensor)
            else copy.copy(leaf)
            for leaf in self._leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        # A model that takes gradients itself needs autograd.
        with quiet_torch(), torch.set_grad_enabled(self._takes_gradients):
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
        """Runs the model in f64.

        A cache is written in place, so it is widened too, until it is restored.
        """
        changed = {identity(stored_tensor(self.program, x)) for x in changed_tensors(self.program)}
        for module in model.modules() if model is self.source.model else ():
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and buffer.dtype in NARROW and identity(buffer) in changed:
                    module._buffers[name] = buffer.double()
        with InDouble():
            yield


def arrays_in(results: Sequence[Any]) -> list[np.ndarray]:
    return [to_array(x).copy() for x in results if isinstance(x, torch.Tensor)]


def _is_unchecked(op: Any) -> bool:
    return op.namespace not in _CHECKED_NAMESPACES or any(x in op.name() for x in _UNCHECKED_WORDS)


def _own_tolerance(node: Node) -> float:
    """Returns the tolerance for one op.

    An input, a weight or a view is exact, whatever its dtype.
    """
    if "quantized_decomposed.quantize" in str(node.target):
        return QUANTIZED_TOLERANCE
    if node.op != "call_function" or getattr(node.target, "is_view", False):
        return 0
    return tolerance_for(DTYPES[x.dtype].name for x in tensors_of(node) if x.dtype in DTYPES)
