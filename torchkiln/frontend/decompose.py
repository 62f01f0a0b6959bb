"""Reducing a program to functional ops, keeping whole the ones that our passes know."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export import ExportedProgram

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend.export import tracing
from torchkiln.frontend.opaque import SUBSTITUTES

aten = torch.ops.aten


def schema_name(op: Any) -> str:
    """The op's name as it will stand in the IR, such as `aten.add.Tensor`."""
    return str(op).removesuffix(".default")


def _instance_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    use_input_statistics: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool,
) -> torch.Tensor:
    if mean is None or variance is None:
        return aten.group_norm.default(x, x.size(1), weight, bias, epsilon)
    if not use_input_statistics:
        return torch.batch_norm(x, weight, bias, mean, variance, False, momentum, epsilon, cudnn)
    spatial = list(range(2, x.dim()))
    instance_variance, instance_mean = torch.var_mean(x.detach(), spatial)
    for running, new in ((mean, instance_mean), (variance, instance_variance)):
        running.lerp_(new.mean(0).to(running.dtype), momentum)
    return aten.group_norm.default(x, x.size(1), weight, bias, epsilon)


@functools.cache
def _table(kept: frozenset[str]) -> dict[Any, Callable[..., Any]]:
    # PyTorch's wider table serves the ops that its default one leaves whole.
    wider = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and not str(op).endswith("_scatter.default")  # Those write in place.
        and torch.Tag.nondeterministic_seeded not in op.tags
    }
    table = wider | torch.export.default_decompositions().materialize()
    table[aten.instance_norm.default] = _instance_norm
    table |= {op: f for op, f in SUBSTITUTES.items() if isinstance(op, torch._ops.OpOverload)}
    return {op: function for op, function in table.items() if schema_name(op) not in kept}


def decompose(program: ExportedProgram, kept: frozenset[str]) -> ExportedProgram:
    """A new program. `program` is left as it was."""
    try:
        with tracing():
            return program.run_decompositions(dict(_table(kept)))
    except Exception as error:
        raise KilnError(f"PyTorch could not decompose the model: {summarize(error)}") from error
