"""One piece of a graph, compiled at its first call, when there are real tensors to verify with."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.options import Options
from torchkiln.dialect.build import inverse
from torchkiln.frontend.export import Source
from torchkiln.pipeline.compiling import compile_sources
from torchkiln.runtime.module import Module, entry_of

_MOST_VARIANTS = 8
_log = logging.getLogger("torchkiln")
_compiling = threading.RLock()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Outside whatever PyTorch is tracing or running, so that an export of our own can start."""
    with (
        _disable_current_modes(),
        torch._guards.tracing(None),
        torch._guards.compile_context(None),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


class _OnTensors(torch.nn.Module):
    """A module takes only tensors, so a size travels as an empty tensor of that length."""

    def __init__(self, graph: GraphModule, is_size: Sequence[bool]) -> None:
        super().__init__()
        self.graph, self._is_size = graph, is_size

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.graph(
            *(x.size(0) if is_size else x for x, is_size in zip(tensors, self._is_size))
        )


class Piece(torch.nn.Module):
    """Weights are inputs like any other, so an update to them is never missed."""

    def __init__(self, graph: GraphModule, options: Options) -> None:
        super().__init__()
        self.graph, self._options = graph, options
        self._examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        results = pytree.tree_leaves(graph.graph.output_node().args)
        self._orders = [_axis_order(node.meta.get("val")) for node in results]
        self._variants: list[Module] = []
        self._gave_up = False

    def forward(self, *values: Any) -> Any:
        tensors = [
            x if isinstance(x, torch.Tensor) else torch.empty(x, 0) if x >= 0 else None
            for x in values
        ]
        module = None if any(x is None for x in tensors) else self._module_for(tensors)
        if module is None:
            return self.graph(*values)
        try:
            results = module(*tensors)
        except KilnError:
            return self.graph(*values)  # It raises PyTorch's own error, such as IndexError.
        leaves, structure = pytree.tree_flatten(results)
        return pytree.tree_unflatten(map(_laid_out, leaves, self._orders), structure)

    def _module_for(self, tensors: Sequence[Any]) -> Module | None:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        for module in self._variants:
            if entry_of(module, "main").accepts(shapes):
                return module
        with _compiling:
            if self._gave_up:
                return None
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
                _OnTensors(self.graph, is_size),
                tuple(x.detach().clone() for x in tensors),
                None,
                (axes,) if any(axes) else None,
                declares_ranges=False,
            )
            return compile_sources({"main": source}, self._options)


def _axis_order(expected: Any) -> list[int] | None:
    """A result's axes as they lie in memory, which the ops after it were traced for."""
    if not isinstance(expected, torch.Tensor):
        return None
    strides = [int(x) if is_concrete_int(x) else x.node.hint for x in expected.stride()]
    return sorted(range(expected.dim()), key=lambda axis: -(strides[axis] or float("inf")))


def _laid_out(result: Any, order: list[int] | None) -> Any:
    if order is None:
        return result
    return torch.as_tensor(result).permute(order).contiguous().permute(inverse(order))
