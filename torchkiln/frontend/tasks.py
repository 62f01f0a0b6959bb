"""From a model and a task to the entry points that are compiled."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.options import TASKS, Options
from torchkiln.common.shape_options import DynamicAxis, InputShape
from torchkiln.common.task import CLASSIFY, EMBED
from torchkiln.frontend.export.capture import require_values
from torchkiln.frontend.huggingface import adapters, checkpoint, examples
from torchkiln.frontend.huggingface.heads import fitted
from torchkiln.frontend.huggingface.raw_inputs import RawInputs, raw_inputs_of
from torchkiln.frontend.sources import load_source
from torchkiln.frontend.sources.source import Source

if TYPE_CHECKING:
    from torchkiln.frontend.huggingface.generation.entry_points import Generator


@dataclass(frozen=True)
class Job:
    sources: dict[str, Source]
    generator: Generator | None = None
    chosen: Any = None  # The transformers model, if a checkpoint or a task named one.
    raw_inputs: RawInputs | None = None


def _is_from_transformers(model: Any) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(model, library.PreTrainedModel)


def _check(task: Any, context: Any, batch: Any) -> None:
    if task is not None and task not in TASKS:
        raise KilnError(f"unknown task {task!r}. {did_you_mean(str(task), TASKS)}")
    for name, value, unit in (("context", context, "tokens"), ("batch", batch, "texts")):
        if value is not None and task != "generate":
            raise KilnError(f"a {name} needs the task generate.")
        if value is not None and (not isinstance(value, Integral) or isinstance(value, bool)):
            raise KilnError(f"the {name} must be a whole number of {unit}, not {value!r}.")
    if batch is not None and batch < 1:
        raise KilnError(f"the batch must be at least 1, not {batch}.")


def job_for(
    given: Source,
    task: str | None = None,
    context: int | None = None,
    shapes: Sequence[InputShape] = (),
    axes: Sequence[DynamicAxis] = (),
    *,
    trust_remote_code: bool = False,
    batch: int | None = None,
    options: Options | None = None,
) -> Job:
    """Loads the model if it is given by name, and returns the entry points that its task needs."""
    _check(task, context, batch)
    options = options or Options()
    if task == "generate" and (shapes or axes):
        raise KilnError("the task generate sets its own shapes. Use --context for the length.")
    name = given.model if isinstance(given.model, str) else ""
    if name.startswith("hf:"):
        narrows = task == "generate" and options.target == "cpu" and not options.precision
        model = checkpoint.load_model(name.removeprefix("hf:"), trust_remote_code, task, narrows)
        given = replace(given, model=model)
    elif name:
        loaded = load_source(name, shapes, axes)
        shaped = given.dynamic_shapes or loaded.dynamic_shapes
        given = replace(given, model=loaded.model) if given.example else loaded
        given = replace(given, dynamic_shapes=shaped)
    if task is None and not name.startswith("hf:"):
        return Job({"main": given})
    if adapters.is_adapted(given.model):
        given = replace(given, model=adapters.merged_copy(given.model))
    if not _is_from_transformers(given.model):
        raise KilnError(
            f"a task needs a transformers model, not a {type(given.model).__name__}. "
            "Name one as hf:MODEL, or leave the task out."
        )
    require_values(given.model)
    if task == "generate":
        from torchkiln.frontend.huggingface.generation.entry_points import plan_generation

        planned = plan_generation(
            given.model,
            context and int(context),
            batch and int(batch),
            is_static=options.target == "cuda",
        )
        return Job(*planned, given.model)
    model = fitted(given.model, task)
    raw = raw_inputs_of(model, task) if task in (CLASSIFY, EMBED) else None
    if given.example:
        return Job({"main": replace(given, model=model)}, None, model, raw)
    if given.dynamic_shapes is not None:
        raise KilnError("dynamic_shapes needs example inputs. Give args or kwargs too.")
    return Job({"main": examples.source_for(model, shapes, axes, task)}, None, model, raw)
