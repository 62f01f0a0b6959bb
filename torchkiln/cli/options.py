"""Options that several commands take."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from torchkiln.cli.arrays import batches_in
from torchkiln.common.options import (
    DEFAULT_TIME_LIMIT,
    PRECISIONS,
    QUANTIZATIONS,
    TARGETS,
    TASKS,
    Options,
)
from torchkiln.pipeline.progress import Progress

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _calibration(context: click.Context, _option: Any, paths: Sequence[str]) -> Any:
    """`--task` is eager, so it is known by now."""
    are_texts = context.params.get("task") == "generate"
    return batches_in(paths, are_texts=are_texts) if paths else None


def _together(*decorators: _Decorator) -> _Decorator:
    return lambda command: functools.reduce(
        lambda inner, outer: outer(inner), reversed(decorators), command
    )


shape_option = click.option(
    "--input",
    "shapes",
    multiple=True,
    metavar="NAME=SHAPE[:DTYPE]",
    help="An input's shape, as x=1x3x224x224:f32.",
)
entry_option = click.option(
    "--entry", default="main", metavar="NAME", help="The entry point.  [default: main]"
)

model_options = _together(
    click.argument("model"),
    shape_option,
    click.option(
        "--dynamic", "axes", multiple=True, metavar="NAME:AXIS=MIN..MAX", help="Let a size vary."
    ),
    click.option(
        "--task", type=click.Choice(TASKS), is_eager=True, help="The job of a transformers model."
    ),
    click.option(
        "--context", type=int, metavar="N", help="With --task generate, the most tokens to hold."
    ),
    click.option(
        "--batch", type=int, metavar="N", help="With --task generate, texts to decode together."
    ),
    click.option("--trust-remote-code", is_flag=True, help="Run an hf: repository's own code."),
    click.option("--target", default="cpu", metavar="|".join(TARGETS), show_default=True),
    click.option(
        "--cpu",
        default="host",
        metavar="LEVEL",
        help="host, or levels such as x86-64-v3,x86-64-v4.",
        show_default=True,
    ),
    click.option("--arch", metavar="ARCH", help="The GPU, such as sm_90a, apple7 or coopmat32."),
    click.option("--portable", is_flag=True, help="Use IREE's code generation, not our kernels."),
    click.option("--exact", is_flag=True, help="No Winograd convolutions."),
    click.option("--quantize", type=click.Choice(QUANTIZATIONS), help="Integers for floats."),
    click.option(
        "--calibration",
        multiple=True,
        metavar="FILE",
        callback=_calibration,
        help="Typical inputs: a .npz for int8, a text for int4-weights, or a folder of them.",
    ),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        help="16-bit or TF32 operands for matmuls, convolutions and attention.",
    ),
    click.option("--schedules", type=Path, metavar="FILE", help="The choices that --tune made."),
    click.option(
        "--time-limit",
        type=click.FloatRange(0, min_open=True),
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help=f"For each stage.  [default: {DEFAULT_TIME_LIMIT:g}]",
    ),
)

module_options = _together(
    click.argument("file"),
    click.option(
        "--threads", type=int, metavar="N", help="CPU threads.  [default: the usable cores]"
    ),
    click.option(
        "--device", metavar="DEVICE", help="Such as cuda:1.  [default: the file's target]"
    ),
    click.option(
        "--weights", metavar="FILE", help="The weights file, if it is not beside the module."
    ),
    click.option(
        "--no-check-weights", is_flag=True, help="Map the weights file, and skip its checksum."
    ),
)


def load_module(
    file: str, threads: int | None, device: str | None, weights: str | None, no_check_weights: bool
) -> Any:
    from torchkiln.runtime.module import load

    return load(file, threads, device=device, weights=weights, check_weights=not no_check_weights)


def load_job(
    model: str,
    task: str | None,
    context: int | None,
    batch: int | None,
    shapes: list[str],
    axes: list[str],
    trust_remote_code: bool,
    options: Options,
    progress: Progress,
) -> Any:
    from torchkiln.api import require_compiler
    from torchkiln.common.shape_options import DynamicAxis, InputShape

    parsed = [InputShape.parse(text) for text in shapes], [DynamicAxis.parse(text) for text in axes]
    require_compiler()
    progress.announce("load")
    with progress.timing("load"):
        from torchkiln.frontend.sources.source import Source
        from torchkiln.frontend.tasks import job_for

        return job_for(
            Source(model),
            task,
            context,
            *parsed,
            trust_remote_code=trust_remote_code,
            batch=batch,
            options=options,
        )
