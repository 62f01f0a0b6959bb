"""Reducing a program to functional ops, keeping whole the ones that our passes know."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend import frames
from torchkiln.frontend.compat.patches import keeping_ops, tracing
from torchkiln.frontend.compat.private import OpOverload, OpOverloadPacket, decomposition_table
from torchkiln.frontend.decompose import interpolate
from torchkiln.frontend.decompose.aliasing import without_written_expansions
from torchkiln.frontend.decompose.complex.split import (
    KEPT_WHOLE,
    illegal_complex_ops,
    split_complex,
)
from torchkiln.frontend.decompose.legality import inexact_resizes, schema_name
from torchkiln.frontend.decompose.op_by_op import decompose_op_by_op
from torchkiln.frontend.decompose.strides import drop_memory_offsets, read_from_storage
from torchkiln.frontend.decompose.unused import INDEXING, drop_uncheckable
from torchkiln.frontend.dtypes import all_nodes, graphs_of
from torchkiln.frontend.export.attributes import refusal_of_memory
from torchkiln.frontend.export.custom_ops import SUBSTITUTES
from torchkiln.frontend.export.recurrent import NETWORKS
from torchkiln.frontend.sources.source import Source
from torchkiln.ir.locations import at_line, refusal

aten = torch.ops.aten

_Table = dict[Any, Callable[..., Any]]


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
def _tables(kept: frozenset[str]) -> tuple[_Table, _Table]:
    """Returns two decomposition tables.

    The first prefers export's own decompositions. The second serves the ops that those leave whole.
    """
    wider = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and op is not aten.sym_numel.default  # It gives no tensor.
        and not str(op).endswith("_scatter.default")  # Those write in place.
        and torch.Tag.nondeterministic_seeded not in op.tags
    }
    first = wider | torch.export.default_decompositions().materialize()
    first |= interpolate.DECOMPOSITIONS
    first[aten.instance_norm.default] = _instance_norm
    first |= {op: f for op, f in (SUBSTITUTES | NETWORKS).items() if isinstance(op, OpOverload)}
    first, wider = (
        {op: f for op, f in table.items() if schema_name(op) not in kept | KEPT_WHOLE}
        for table in (first, wider)
    )
    return first, wider


def _own_table(given: Any) -> _Table:
    if not isinstance(given, Mapping | None):
        raise KilnError("decompositions must be a dict from torch ops to functions.")
    table: _Table = {}
    for key, function in (given or {}).items():
        op: Any = getattr(key, "_opoverload", key)  # A `custom_op` holds one.
        is_packet = isinstance(op, OpOverloadPacket)
        if not ((is_packet or isinstance(op, OpOverload)) and callable(function)):
            raise KilnError(
                f"decompositions must map an op, such as torch.ops.aten.erfinv, to a function. "
                f"The entry for {key!r} does not."
            )
        overloads = [getattr(op, name) for name in op.overloads()] if is_packet else [op]
        table |= dict.fromkeys(overloads, function)
    return table


def _dynamic_axes(program: ExportedProgram) -> dict[tuple[int, int], str]:
    names = set(program.graph_signature.user_inputs)
    nodes = (node for node in program.graph.find_nodes(op="placeholder") if node.name in names)
    tensors = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    return {
        (position, axis): node.name
        for position, node in enumerate(tensors)
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    }


def _writes_to_a_constant(program: ExportedProgram) -> bool:
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    ops = (x for x in program.graph.nodes if isinstance(x.target, OpOverload))
    return any(x.target._schema.is_mutable and str(x.args[0]) in constants for x in ops)


def decompose(source: Source, program: ExportedProgram, kept: frozenset[str]) -> ExportedProgram:
    """Returns the decomposed program. `program` is left as it was."""
    (first, wider), asked = _tables(kept), source.dimensions()
    first = first | _own_table(source.decompositions)
    before = {
        place: name
        for place, name in _dynamic_axes(program).items()
        if asked.get(place) != Dim.AUTO
    }
    if illegal_ops := list(inexact_resizes(program)):
        raise refusal(illegal_ops, "any target")
    # A saved program keeps its guards only as Python, which just a whole trace runs.
    replays_guards = isinstance(source.model, ExportedProgram) and source.model._guards_code

    def decomposed(program: ExportedProgram) -> ExportedProgram:
        for module in graphs_of(program.graph_module) if program is not given else ():
            module.recompile()
        quickly = None if replays_guards else decompose_op_by_op(program, first)
        return quickly or program.run_decompositions(dict(first))

    program = given = without_written_expansions(program)
    try:
        with tracing(), keeping_ops(INDEXING):
            result = decomposed(program)
            if left := [node for node in all_nodes(result.graph_module) if node.target in wider]:
                # Through the table, PyTorch would keep an op that has a CPU kernel too.
                for node in left:
                    node.target = wider[node.target]
                result = decomposed(result)
            illegal_ops = list(illegal_complex_ops(result.graph_module))
            if not illegal_ops and split_complex(result.graph_module):
                result = decomposed(result)
    except Exception as error:
        if changed := re.match(r"Constant (\S+) is mutated", str(error)):
            raise refusal_of_memory(changed[1]) from error
        if _writes_to_a_constant(program):
            raise KilnError(
                "the program changes a tensor that torch.export took for a constant, as it does "
                "transformers' static cache. Export with strict=True, or compile the model itself "
                'with task="generate".'
            ) from error
        where = at_line(frames.spell(frames.frame_of_error(error))) if source.decompositions else ""
        raise KilnError(
            f"PyTorch could not decompose the model{where}: {summarize(error)}"
        ) from error
    if illegal_ops:
        raise refusal(illegal_ops, "any target")
    read_from_storage(result.graph_module)
    drop_memory_offsets(result.graph_module)
    drop_uncheckable(result.graph_module, kept)
    for position, axis in before.keys() - _dynamic_axes(result).keys():
        raise KilnError(
            f"axis {axis} of input '{before[position, axis]}' cannot be dynamic: PyTorch unrolls "
            "or fixes it while it decomposes the model. Make that size static."
        )
    return result
