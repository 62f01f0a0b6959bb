"""`file.py:factory`: a function that returns a model and its example inputs."""

import importlib.util
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.common.errors import KilnError, did_you_mean, summarize
from torchkiln.common.shape_options import DynamicAxis, InputShape
from torchkiln.frontend import frames
from torchkiln.frontend.sources import shapes as shaping
from torchkiln.frontend.sources.source import Source
from torchkiln.ir.locations import at_line


def _call(path: Path, name: str | None) -> Any:
    module_name = (
        path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "kiln_model"
    )
    loader = SourceFileLoader(module_name, str(path.resolve()))  # Whatever the suffix's case.
    spec = importlib.util.spec_from_file_location(module_name, path.resolve(), loader=loader)
    assert spec and spec.loader
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As when Python runs a script.
    try:
        spec.loader.exec_module(module)
        own = [
            key
            for key, x in vars(module).items()
            if callable(x) and getattr(x, "__module__", "") == module_name
        ]
        if not name or not callable(getattr(module, name, None)):
            hint = did_you_mean(name or "", own) if own else "It defines none."
            raise KilnError(
                f"name a function of {path} that returns (model, example_inputs), as {path}:NAME. "
                f"{hint}"
            )
        return getattr(module, name)()
    except KilnError:
        raise
    except (Exception, SystemExit) as error:
        where = at_line(frames.spell(frames.frame_of_error(error)))
        raise KilnError(
            f"{path} raised {type(error).__name__}{where}: {summarize(error)}"
        ) from error


def load(
    path: Path, name: str | None, shapes: Sequence[InputShape], axes: Sequence[DynamicAxis]
) -> Source:
    made = _call(path, name)
    model, *rest = made if isinstance(made, tuple | list) and made else [made]
    if not isinstance(model, torch.nn.Module | ExportedProgram) or len(rest) > 3:
        raise KilnError(
            f"{name}() must return (model, args[, kwargs[, dynamic_shapes]]), not a "
            f"{type(made).__name__}."
        )
    if rest and isinstance(rest[0], dict):
        rest.insert(0, ())
    elif rest:
        rest[0] = tuple(rest[0]) if isinstance(rest[0], tuple | list) else (rest[0],)
    source = Source(model, *rest[:3])
    if (shapes or axes) and isinstance(model, ExportedProgram):
        raise KilnError("an exported program's shapes are fixed. Return the model instead.")
    if source.example is None and not shapes and isinstance(model, torch.nn.Module):
        raise KilnError(
            f"{name}() gave no example inputs. Return (model, (x,)), or add --input "
            "NAME=SHAPE:DTYPE."
        )
    return _reshaped(source, shapes, axes) if shapes or axes else source


def _reshaped(source: Source, shapes: Sequence[InputShape], axes: Sequence[DynamicAxis]) -> Source:
    forward = inspect.signature(source.model.forward)
    try:
        bound = forward.bind_partial(*source.args or (), **source.kwargs or {})
    except TypeError as error:
        raise KilnError(f"the example inputs do not fit the model: {error}.") from None
    inputs = bound.arguments
    for wanted in shapes:
        shaping.require_input(wanted.name, forward.parameters)
        given = inputs.get(wanted.name)
        inputs[wanted.name] = shaping.example_for(
            wanted, given if isinstance(given, torch.Tensor) else None
        )
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    dynamic: dict[str, dict[int, Any]] = {}
    for axis in axes:
        shaping.require_input(axis.name, tensors)
        shape = list(inputs[axis.name].shape)
        shaping.require_axis(axis, len(shape))
        shape[axis.axis] = shaping.example_size(shape[axis.axis], axis)
        inputs[axis.name] = shaping.resized(inputs[axis.name], shape)
        dynamic.setdefault(axis.name, {})[axis.axis] = shaping.dimension(axis)
    collection = torch.export.ShapesCollection()
    for name, dimensions in dynamic.items():
        collection[inputs[name]] = dimensions
    specified = (
        collection.dynamic_shapes(source.model, bound.args, bound.kwargs)
        if axes
        else source.dynamic_shapes
    )
    return Source(source.model, bound.args, bound.kwargs, specified)
