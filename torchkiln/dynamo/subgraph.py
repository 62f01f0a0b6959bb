"""One subgraph, compiled at its first call, when there are real tensors to verify with."""

import contextlib
import logging
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import Dim
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.options import Options
from torchkiln.common.torch_tensors import to_tensor
from torchkiln.dialect.build import inverse
from torchkiln.driver.compile import compile_sources
from torchkiln.dynamo.tensor_call import AxisOrder, TensorCall
from torchkiln.frontend.compat.private import (
    compile_context,
    disable_current_modes,
    pytree,
    tracing_context,
)
from torchkiln.frontend.compat.quiet import one_at_a_time
from torchkiln.frontend.dtypes import tensors_of
from torchkiln.frontend.sources.source import Source
from torchkiln.runtime.engine import Engine
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.tuning.hardware import for_local_card

_MOST_VARIANTS = 8
_MOST_KEPT_CALLS = 64
_shape_of = operator.attrgetter("shape")
_log = logging.getLogger("torchkiln")

_Call = Callable[[Sequence[Any]], Any]
Weights = Mapping[int, torch.Tensor]  # By their places among a graph's inputs.


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Leaves whatever PyTorch is tracing or running, so that an export of our own can start."""
    with (
        disable_current_modes(),
        tracing_context(None),
        compile_context(None),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _as_tensor(value: Any) -> torch.Tensor:
    """Returns a tensor with its values in its memory, and a size as an empty tensor."""
    if isinstance(value, torch.Tensor):
        return value.resolve_neg()
    if type(value) is not int or value < 0:
        raise KilnError(f"{value} is no size.")
    return torch.empty(value, 0, device="cpu")


def on_cpu(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: torch.device("cpu") if name == "device" else x for name, x in kwargs.items()}


def _for_tracing(graph: GraphModule) -> GraphModule:
    """Returns the same graph on the CPU, where a compile traces and verifies it."""
    copied = torch.fx.Graph()
    copied.output(copied.graph_copy(graph.graph, {}))
    for node in copied.nodes:
        node.kwargs = on_cpu(node.kwargs)
    return GraphModule(graph, copied)


class _OnTensors(torch.nn.Module):
    """Wraps a graph to take only tensors. A size travels as an empty tensor of that length."""

    def __init__(self, graph: GraphModule, is_size: Sequence[bool], weights: Weights) -> None:
        super().__init__()
        self.graph, self._is_size, self._places = graph, is_size, list(weights)
        for place, weight in weights.items():
            self.register_buffer(f"weight{place}", weight.detach().cpu())

    def forward(self, *tensors: torch.Tensor) -> Any:
        values = [x.size(0) if is_size else x for x, is_size in zip(tensors, self._is_size)]
        return self.graph(
            *_with_weights(values, {i: getattr(self, f"weight{i}") for i in self._places})
        )


def _with_weights(values: Sequence[Any], weights: Weights) -> list[Any]:
    others = iter(values)
    return [weights[i] if i in weights else next(others) for i in range(len(values) + len(weights))]


class Subgraph:
    """Runs a subgraph through torchkiln.

    It is called with all of its inputs but `weights`, which are compiled as constants. Any other
    weight is an input, so an update to it is never missed.
    """

    def __init__(
        self, graph: GraphModule, options: Options, weights: Weights | None = None
    ) -> None:
        self.graph, self._options, self._weights = graph, options, weights or {}
        inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
        self._examples = [node.meta["val"] for i, node in inputs if i not in self._weights]
        self._takes_only_plain_tensors = all(
            isinstance(x, torch.Tensor) and not x.is_neg() for x in self._examples
        )
        results = [x.meta.get("val") for x in pytree.tree_leaves(graph.graph.output_node().args)]
        self._results = [(x.dtype, _axis_order(x)) for x in results if isinstance(x, torch.Tensor)]
        devices = (x.device for node in graph.graph.nodes for x in tensors_of(node))
        self._card = next((x for x in devices if x.type == "cuda"), None)
        self._variants: list[Module] = []
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._gave_up = False

    def __call__(self, *values: Any) -> Any:
        try:
            tensors = values if self._takes_only_plain_tensors else tuple(map(_as_tensor, values))
            key = (os.getpid(), *map(_shape_of, tensors))
            if call := self._calls.get(key) or self._new_call(key, tensors):
                return call(tensors)
        except KilnError:
            pass  # PyTorch raises its own error, such as IndexError.
        return self.graph(*_with_weights(values, self._weights))

    def _new_call(self, key: tuple[Any, ...], tensors: Sequence[Any]) -> _Call | None:
        if (module := self._module_for(tensors)) is None:
            return None
        if len(self._calls) >= _MOST_KEPT_CALLS:
            self._calls.clear()
        if self._card:
            return self._calls.setdefault(
                key, partial(_call_on_card, module, self._card, self._results)
            )
        return self._calls.setdefault(key, TensorCall(module, key[1:], self._results))

    def _compiled_for(self, shapes: tuple[tuple[int, ...], ...]) -> Module | None:
        return next((x for x in self._variants if entry_of(x, "main").accepts(shapes)), None)

    def _module_for(self, tensors: Sequence[Any]) -> Module | None:
        shapes = tuple([tensor.shape for tensor in tensors])
        if (module := self._compiled_for(shapes)) or self._gave_up:
            return module
        with one_at_a_time():
            # Another thread may have compiled it meanwhile.
            if (module := self._compiled_for(shapes)) or self._gave_up:
                return module
            try:
                if len(self._variants) == _MOST_VARIANTS:
                    raise KilnError(
                        f"it needed more than {_MOST_VARIANTS} compiles for different sizes."
                    )
                self._variants.append(self._compile(tensors))
            except KilnError as error:
                _log.warning("torchkiln: a graph runs in PyTorch, because %s", summarize(error))
                self._gave_up = True
                return None
            return self._variants[-1]

    def _compile(self, tensors: Sequence[torch.Tensor]) -> Module:
        is_size = [not isinstance(x, torch.Tensor) for x in self._examples]
        shapes = ([x] if size else x.shape for x, size in zip(self._examples, is_size))
        axes = tuple(
            {axis: Dim.AUTO for axis, n in enumerate(shape) if not is_concrete_int(n)}
            for shape in shapes
        )
        with untraced():
            source = Source(
                _OnTensors(
                    _for_tracing(self.graph) if self._card else self.graph, is_size, self._weights
                ),
                tuple(x.detach().cpu().clone() for x in tensors),
                None,
                (axes,) if any(axes) else None,
                declares_ranges=False,
            )
            if self._card is None:
                return compile_sources({"main": source}, self._options)
            options = for_local_card(replace(self._options, target="cuda"), self._card.index)
            built = engine_of(compile_sources({"main": source}, options))
            return Module(Engine(built.archive, built.weights, device=str(self._card)))


def _call_on_card(
    module: Module,
    card: torch.device,
    results: Sequence[tuple[Any, AxisOrder]],
    tensors: Sequence[Any],
) -> Any:
    orders = (order for _, order in results)

    def laid_out(result: Any) -> Any:
        if not isinstance(result, np.ndarray | torch.Tensor):
            return result
        tensor, order = to_tensor(result).to(card), next(orders)
        return tensor.permute(order).contiguous().permute(inverse(order))

    return pytree.tree_map(laid_out, module(*tensors))


def _axis_order(expected: torch.Tensor) -> AxisOrder:
    """Returns a result's axes as they lie in memory, which the ops after it were traced for."""
    strides = [int(x) if is_concrete_int(x) else x.node.hint for x in expected.stride()]
    return sorted(range(expected.dim()), key=lambda axis: -(strides[axis] or float("inf")))
