"""Running `torch.export`, and turning its failures into short errors."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from traceback import extract_tb
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
)
from torch.fx.traceback import preserve_node_meta

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend import frames
from torchkiln.frontend.compat.detectors import tracing_detectors
from torchkiln.frontend.compat.patches import tracing, without_stack_traces
from torchkiln.frontend.compat.private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    TorchRuntimeError,
    UnsupportedOperatorException,
    pytree,
)
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.compat.size_hooks import noting_branches, noting_guard_lines
from torchkiln.frontend.dtypes import why_unsupported
from torchkiln.frontend.export.attributes import (
    clearing_caches,
    noting_changes,
    restoring_attributes,
)
from torchkiln.frontend.export.custom_ops import keeping_opaque
from torchkiln.frontend.size_conditions import Condition
from torchkiln.frontend.sources.source import Source, checked_copy
from torchkiln.ir.locations import at_line


class Exported(NamedTuple):
    program: ExportedProgram
    branches: Sequence[Condition] = ()
    changed_attributes: Sequence[str] = ()


def export(source: Source) -> Exported:
    model = source.model
    for leaf in pytree.tree_leaves(source.example):
        if isinstance(leaf, torch.Tensor) and (reason := why_unsupported(leaf)):
            raise KilnError(f"cannot compile the inputs: {reason}.")
        if isinstance(leaf, torch.Tensor) and leaf.is_meta:
            raise KilnError(
                "an example input is on the meta device and has no values. Give it some."
            )
    if isinstance(model, ExportedProgram):
        if source.dynamic_shapes is not None:
            raise KilnError(
                "an exported program's dynamic sizes are already fixed. "
                "Give dynamic_shapes to torch.export.export instead."
            )
        return Exported(model)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise KilnError(
            f"cannot compile a {type(model).__name__}. "
            "Pass an eager torch.nn.Module or a torch.export.ExportedProgram."
        )
    if not isinstance(source.args, tuple | None) or source.example is None:
        raise KilnError("give the example inputs as a tuple, as in compile(model, (x,)).")
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("torch.ao.nn.quantized"):
            raise KilnError(
                f"the layer '{name or type(layer).__name__}' is from torch.ao's eager-mode "
                "quantization, which torch.export cannot trace. Compile the float model with "
                "--quantize int8-weights, or quantize it with PT2E."
            )
    require_values(model)
    args, kwargs = checked_copy(source.example)
    # Some of PyTorch's own layers trace only if sizes may be taken to be 2 or more.
    for oblivious in (True, False):
        with noting_guard_lines() as restricted_at:
            try:
                with (
                    tracing(oblivious),
                    as_traced(model),
                    tracing_detectors(),
                    preserve_node_meta(),
                    frames.RecordLines(),
                    without_stack_traces(),
                    noting_branches() as branches,
                    restoring_attributes(model) as snapshot,
                    clearing_caches(snapshot),
                    noting_changes(model) as changed,
                ):
                    shapes = source.dynamic_shapes
                    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
                return Exported(program, branches, changed)
            except Exception as error:
                failure = error
        if source.dynamic_shapes is None:
            break
    refusal = None if _is_from_a_body(failure) else _eager_failure(source)
    raise refusal or _explain(failure, restricted_at) from failure


def require_values(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise refusal_of_meta(name)


def refusal_of_meta(name: str) -> KilnError:
    return KilnError(f"'{name}' is on the meta device and has no values. Load the weights.")


@contextlib.contextmanager
def as_traced(model: torch.nn.Module) -> Iterator[None]:
    """Sets a model up to run as it is traced. A transformers model then returns no cache."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    caching: list[Any] = [
        x
        for x in configs
        if "transformers" in type(x).__module__ and getattr(x, "use_cache", False)
    ]
    try:
        for config in caching:
            config.use_cache = False
        with keeping_opaque(model):
            yield
    finally:
        for config in caching:
            config.use_cache = True


def _eager_failure(source: Source) -> KilnError | None:
    """Returns an error if the model fails in eager too, which gives a better reason than a
    tracer.
    """
    buffers = {name: buffer.clone() for name, buffer in source.model.named_buffers()}
    try:
        with quiet_torch(), restoring_attributes(source.model), as_traced(source.model):
            torch.func.functional_call(source.model, buffers, *checked_copy(source.example))
    except Exception as error:
        where = at_line(frames.spell(frames.frame_of_error(error)))
        return KilnError(f"the model fails on the example inputs{where}: {summarize(error)}")
    return None


def _is_from_a_body(error: Exception) -> bool:
    """Returns whether the error came from a branch's or a loop's body, which Dynamo traces."""
    return isinstance(error, TorchRuntimeError) or "higher order operator" in str(error)


def _explain(error: Exception, restricted_at: list[str]) -> KilnError:
    where = at_line(frames.spell(frames.frame_of_error(error)))
    if isinstance(error, GuardOnDataDependentSymNode):
        return KilnError(
            f"the model branches on a tensor's values{where}, which torch.export cannot trace. "
            "Use torch.cond, torch.while_loop or torch.where instead."
        )
    if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
        return KilnError(
            f"{error.func}{where} needs a tensor's values while torch.export traces. "
            "Rewrite it with other ops, or move it out of the model."
        )
    if isinstance(error, UnsupportedOperatorException):
        return KilnError(
            f"torch.export cannot tell the shape of {error.func}{where}. Make its sizes static, or "
            "give a custom op a fake kernel."
        )
    text = str(error)
    if (
        any(x.filename.endswith("rnn.py") for x in extract_tb(error.__traceback__))
        and "Fake" in text
    ):
        return KilnError(
            f"torch.export cannot trace the packed sequence{where}. Give the layer a padded one."
        )
    if _is_from_a_body(error):
        cause = re.search(r'got \w+Error\("(.*)"\)', text) or re.search(
            r"Explanation: (.*?)(?: Found in <|$)", text, re.M
        )
        return KilnError(
            f"PyTorch cannot trace the body of the branch or loop{where}: "
            f"{cause[1][:300] if cause else summarize(error)} Rewrite that body."
        )
    if complaint := re.search(r"^\s+- ((?:You marked|Not all|Received|The values).*)", text, re.M):
        reason = re.sub(r"L\['(\w+)'\]", r"\1", complaint[1].split(". ")[0].rstrip("."))
        fixes = re.search(r"Suggested fixes:\n((?:  .*\n?)+)", text)
        remedy = f" PyTorch suggests: {'; '.join(fixes[1].strip().splitlines())}" if fixes else ""
        return KilnError(
            f"a size cannot be as dynamic as asked{at_line(next(iter(restricted_at), None))}: "
            f"{reason[:300]}. Change the model, or narrow the size's range.{remedy}"
        )
    return KilnError(f"torch.export failed{where}: {summarize(error)}")
