"""One subgraph, compiled at its first call, when there are real tensors to verify with."""

import contextlib
import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.options import Options
from torchkiln.common.torch_tensors import to_array, to_tensor
from torchkiln.driver.compile import compile_sources
from torchkiln.frontend.compat.private import (
    compile_context,
    disable_current_modes,
    pytree,
    tracing_context,
)
from torchkiln.frontend.compat.quiet import one_at_a_time
from torchkiln.frontend.sources.source import Source
from torchkiln.runtime.module import Module, entry_of

_MOST_VARIANTS = 8
_log = logging.getLogger("torchkiln")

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


def _as_tensor(value: Any) -> torch.Tensor | None:
    """Returns a tensor as it is and a size as an empty tensor, or None for any other number."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.empty(value, 0) if type(value) is int and value >= 0 else None


class _OnTensors(torch.nn.Module):
    """Wraps a graph to take only tensors. A size travels as an empty tensor of that length."""

    def __init__(self, graph: GraphModule, is_size: Sequence[bool], weights: Weights) -> None:
        super().__init__()
        self.graph, self._is_size, self._places = graph, is_size, list(weights)
        for place, weight in weights.items():
            self.register_buffer(f"weight{place}", weight.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        values = [x.size(0) if is_size else x for x, is_size in zip(tensors, self._is_size)]
        return self.graph(
            *_with_weights(values, {i: getattr(self, f"weight{i}") for i in self._places})
        )


def _with_weights(values: Sequence[Any], weights: Weights) -> list[Any]:
    others = iter(values)
    return [weights[i] if i in weights else next(others) for i in range(len(values) + len(weights))]


class Subgraph(torch.nn.Module):
    """Runs a subgraph through torchkiln.

    It is called with all of its inputs but `weights`, which are compiled as constants. Any other
    weight is an input, so an update to it is never missed.
    """

    def __init__(
        self, graph: GraphModule, options: Options, weights: Weights | None = None
    ) -> None:
        super().__init__()
        self.graph, self._options, self._weights = graph, options, weights or {}
        inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
        self._examples = [node.meta["val"] for i, node in inputs if i not in self._weights]
        results = pytree.tree_leaves(graph.graph.output_node().args)
        self._orders = [_axis_order(node.meta.get("val")) for node in results]
        self._variants: list[Module] = []
        self._gave_up = False

    def forward(self, *values: Any) -> Any:
        tensors = list(map(_as_tensor, values))
        module = None if any(x is None for x in tensors) else self._module_for(tensors)
        try:
            if module is not None:
                results = module(*map(to_array, tensors))
                if isinstance(results, tuple | list):
                    return tuple(map(_laid_out, results, self._orders))
                return _laid_out(results, self._orders[0])
        except KilnError:
            pass  # PyTorch raises its own error, such as IndexError.
        return self.graph(*_with_weights(values, self._weights))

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
                _OnTensors(self.graph, is_size, self._weights),
                tuple(x.detach().clone() for x in tensors),
                None,
                (axes,) if any(axes) else None,
                declares_ranges=False,
            )
            return compile_sources({"main": source}, self._options)


def _axis_order(expected: Any) -> list[int] | None:
    """Returns a result's axes as they lie in memory, which the ops after it were traced for."""
    if not isinstance(expected, torch.Tensor):
        return None
    strides = [int(x) if is_concrete_int(x) else x.node.hint for x in expected.stride()]
    return sorted(range(expected.dim()), key=lambda axis: -(strides[axis] or float("inf")))


def _laid_out(result: Any, order: list[int] | None) -> Any:
    if order is None:
        return result
    # Always a copy: memory that PyTorch did not allocate cannot be resized.
    source = to_tensor(result) if isinstance(result, np.ndarray) else torch.as_tensor(result)
    copy = torch.empty_permuted(source.shape, order, dtype=source.dtype)
    if not (copy.is_contiguous() and source.is_contiguous()):
        return copy.copy_(source)
    # PyTorch's own copy would wake its threads, which then spin on the cores that ours need.
    ctypes.memmove(copy.data_ptr(), source.data_ptr(), source.nbytes)
    return copy
