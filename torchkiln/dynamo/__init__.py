"""`torch.compile(model, backend="kiln")`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.options import Options
from torchkiln.dynamo.partition import compile_supported
from torchkiln.frontend.compat.private import (
    LazyGraphModule,
    aot_autograd,
    make_boxed_func,
    runs_without_wrappers,
    unchanged_weights,
)

_OPTIONS = ("cache", "exact", "freezing", "portable", "verify")
_log = logging.getLogger("torchkiln")


def backend(
    graph: GraphModule,
    example: Sequence[Any],
    options: dict[str, bool] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs.

    `options` are flags of `torchkiln.compile`, and `freezing`, which makes the weights constants.
    Inductor's modes change nothing.
    """
    for name in (options or {}).keys() - set(_OPTIONS):
        raise KilnError(f"the kiln backend has no option '{name}'. {did_you_mean(name, _OPTIONS)}")
    tensors = [x for x in (*example, *graph.parameters()) if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        _log.warning(
            "torchkiln: a graph needs gradients, so it runs in PyTorch. "
            "Use torch.no_grad() for inference."
        )
        return graph.forward
    flags = dict(options or {})
    freezes = flags.pop("freezing", False)
    chosen = Options(samples=False, **flags)  # type: ignore[arg-type]

    unwrapped: list[Callable[..., Any]] = []

    def compile_graph(functional: GraphModule, _example: Any) -> Any:
        inputs = functional.graph.find_nodes(op="placeholder")
        weights = {inputs[i] for i in unchanged_weights()} if freezes else set()
        compiled = compile_supported(functional, chosen, weights)
        if len(inputs) == len(example) and runs_without_wrappers():
            # The first call of a lazy module's `forward` replaces it.
            LazyGraphModule.force_recompile(compiled)
            unwrapped.append(compiled.forward)
        return make_boxed_func(compiled.forward)

    # AOTAutograd makes the graph functional, and applies its mutations and aliases around it.
    wrapped = aot_autograd(fw_compiler=compile_graph)(graph, example)
    return unwrapped[0] if unwrapped else wrapped
