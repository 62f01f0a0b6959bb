"""`torch.export`, with its failures put briefly."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from traceback import extract_tb
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.exc import TorchRuntimeError
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend import frames
from torchkiln.frontend.compat.patches import quiet_torch, tracing
from torchkiln.frontend.compat.torchvision import tracing_detectors
from torchkiln.frontend.dtypes import why_unsupported
from torchkiln.frontend.export.attributes import (
    clearing_caches,
    noting_changes,
    restoring_attributes,
)
from torchkiln.frontend.export.custom_ops import keeping_opaque
from torchkiln.frontend.export.size_conditions import Condition, noting_branches
from torchkiln.ir.locations import at_line

_PLAIN = (torch.Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class Source:
    """A model and how to call it: the first four arguments of `torchkiln.compile`."""

    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    # Inputs that a caller may leave out, and the number that then fills each.
    fills: dict[str, int] = field(default_factory=dict)
    # False where nobody asked for the dynamic sizes, and another size just compiles again.
    declares_ranges: bool = True
    decompositions: Mapping[Any, Callable[..., Any]] | None = None  # The user's own.
    follows: bool = False  # Its stored sample starts from the state that the one before left.
    keeps_floats: bool = False  # `quantize` and `precision` leave it alone.
    state_is_cache: bool = False  # Of keys and values, which `quantize` may round.
    is_made_up: bool = False  # Whether we made the example, so that it holds nothing of the user's.

    @property
    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.args is None and self.kwargs is None:
            return getattr(self.model, "example_inputs", None)
        return () if self.args is None else self.args, self.kwargs or {}

    def dimensions(self) -> dict[tuple[int, int], Any]:
        """The `Dim` that the user gave each (input, axis)."""
        if self.dynamic_shapes is None or self.example is None:
            return {}
        args, kwargs = example = _distinct(self.example)
        tensors = [id(x) for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        found: dict[tuple[int, int], Any] = {}

        def note(_path: Any, tensor: Any, shape: Any) -> None:
            axes = shape.items() if isinstance(shape, dict) else enumerate(shape or ())
            for axis, size in axes if isinstance(tensor, torch.Tensor) else ():
                found[tensors.index(id(tensor)), axis] = size

        shapes = self.dynamic_shapes
        if isinstance(shapes, dict | tuple | list):
            named = _combine_args(self.model, args, kwargs)
            inputs = named if isinstance(shapes, dict) else type(shapes)(named.values())
            _tree_map_with_path(note, inputs, shapes, tree_name="inputs")
        return found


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
    args, kwargs = _distinct(source.example)
    # Some of PyTorch's own layers trace only if sizes may be taken to be 2 or more.
    for oblivious in (True, False):
        with _watching_specializations() as restricted_at:
            try:
                with (
                    tracing(oblivious),
                    as_traced(model),
                    tracing_detectors(),
                    preserve_node_meta(),
                    frames.RecordLines(),
                    mock.patch("torch.fx.config.do_not_emit_stack_traces", True),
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
    """How a model runs, for export and as the oracle. A transformers model returns no cache."""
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
    """If the example is invalid, eager gives a better reason than a tracer does."""
    buffers = {name: buffer.clone() for name, buffer in source.model.named_buffers()}
    try:
        with quiet_torch(), restoring_attributes(source.model), as_traced(source.model):
            torch.func.functional_call(source.model, buffers, *_distinct(source.example))
    except Exception as error:
        where = at_line(frames.spell(frames.frame_of_error(error)))
        return KilnError(f"the model fails on the example inputs{where}: {summarize(error)}")
    return None


def _distinct(example: Any) -> Any:
    """Refuse custom objects, and copy tensors: export takes one that comes twice for one input."""

    def prepare(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, _PLAIN):
            where = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:])
            raise KilnError(
                f"the example input {where} is a {type(leaf).__name__}. Inputs can be torch "
                "tensors, numbers, strings and None, in tuples, lists and dicts."
            )
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf

    return pytree.tree_map_with_path(prepare, example)


@contextlib.contextmanager
def _watching_specializations() -> Iterator[list[str]]:
    """Export's error does not say which line restricted a size, but its log of guards does."""
    lines: list[str] = []
    original = ShapeEnv._log_guard

    def record(env: ShapeEnv, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        if line := frames.spell(frames.current_frame()):
            pinned = getattr(guard, "is_Equality", False) and len(guard.free_symbols) == 1
            lines.insert(0 if pinned and guard.lhs.is_Symbol else len(lines), line)
        original(env, prefix, guard, *args, **kwargs)

    ShapeEnv._log_guard = record
    try:
        yield lines
    finally:
        ShapeEnv._log_guard = original


def _is_from_a_body(error: Exception) -> bool:
    """Dynamo traces those of branches and loops, in eager too."""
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
