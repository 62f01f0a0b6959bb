"""`torchkiln.compile`."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchkiln.common.errors import KilnError
from torchkiln.common.files import PathLike
from torchkiln.common.garbage_collection import rarely_collecting
from torchkiln.common.options import DEFAULT_TIME_LIMIT, Options
from torchkiln.runtime.module import Module

_importing = threading.RLock()  # Two threads that import PyTorch's tracers at once can deadlock.


def require_compiler() -> None:
    packages = {"torch": "torch", "torch_mlir": "torch-mlir", "iree.compiler": "iree-base-compiler"}
    if missing := [package for module, package in packages.items() if not find_spec(module)]:
        raise KilnError(
            f"compiling needs {', '.join(missing)}, and only the runtime is installed. "
            "Run `pip install .` in torchkiln's source folder."
        )


def compile(
    model: Any,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    *,
    entry_points: Mapping[str, Any] | None = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    task: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    cpu: str = "host",
    arch: str | None = None,
    portable: bool = False,
    exact: bool = False,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    precision: str | None = None,
    tune: float | None = None,
    schedules: PathLike | None = None,
    verify: bool = True,
    samples: bool = True,
    cache: bool = True,
    weights: PathLike | None = None,
    dump_ir: PathLike | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> Module:
    """Compile a model. It and its inputs are left as they were.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or a name that `kiln compile` takes, such as
            `"hf:google-t5/t5-small"`.
        args, kwargs, dynamic_shapes: As for `torch.export.export`.
        entry_points: More functions, which share weights and state with `model`. Each is an
            `ExportedProgram` or a tuple `(model, args[, kwargs[, dynamic_shapes]])`.
        decompositions: For an op that cannot be compiled, a function that does the same with
            other ops, as `{torch.ops.mine.warp: function}`.
        task: For a transformers model, which then needs no `args`: `"generate"`, `"classify"`,
            `"embed"` or `"features"`.
        context: With `task="generate"`, the most tokens that the cache holds.
        batch: With `task="generate"`, the most texts that are decoded together.
        cpu: `"host"`, a level such as `"x86-64-v3"`, or several joined by commas.
        arch: The GPU's architecture, such as `"sm_89"`. On CUDA it defaults to this machine's.
        portable: Use IREE's code generation in place of our kernels.
        exact: No Winograd convolutions.
        quantize: `"int8"` computes layers in 8 bits. `"int8-weights"` and `"int4-weights"` are
            for models that are bound by reading their weights.
        calibration: For `"int8"`, typical batches: each a tuple of args, or a dict of kwargs.
            For `"int4-weights"` with `task="generate"`, typical texts or chats.
        precision: `"f16"`, `"bf16"` or on CUDA `"tf32"`, for the operands of an f32 model's
            matmuls, convolutions and attention. Sums stay in f32. A CPU without such instructions
            rounds only weights.
        tune: Seconds to spend timing other schedules for the costly kernels, on this machine.
        schedules: A JSON file that `tune` adds its choices to, and that later compiles read.
        verify: Compare with eager PyTorch, and raise on a mismatch.
        samples: Store a call on drawn inputs, for `kiln check`. The example is never stored.
        cache: Reuse and keep the result in the compile cache.
        weights: Keep the weights in a file of this name, which `save` writes beside the module.
        dump_ir: A folder for the IR after each stage.
        time_limit: Seconds that any one stage may take.
    """
    require_compiler()
    with _importing, rarely_collecting():
        from torchkiln.driver.compile import compile_sources
        from torchkiln.frontend.compat.quiet import one_at_a_time
        from torchkiln.frontend.sources.source import Source
        from torchkiln.frontend.tasks import job_for

    options = Options(
        target=target,
        cpu=cpu,
        arch=arch,
        portable=portable,
        exact=exact,
        quantize=quantize,
        precision=precision,
        tune=tune,
        schedules=None if schedules is None else Path(schedules),
        verify=verify,
        samples=samples,
        cache=cache,
        weights=None if weights is None else os.fspath(weights),
        dump_ir=None if dump_ir is None else Path(dump_ir),
        time_limit=time_limit,
    )
    with one_at_a_time():
        job = job_for(
            Source(model, args, kwargs, dynamic_shapes), task, context, batch=batch, options=options
        )
    sources = dict(job.sources)
    for name, entry in (entry_points or {}).items():
        parts = entry if isinstance(entry, tuple) else (entry,)
        if name in job.sources or not 1 <= len(parts) <= 4:
            raise KilnError(
                f"the entry point '{name}' needs a name other than "
                f"{' and '.join(map(repr, job.sources))}, and an ExportedProgram or a tuple "
                "(model, args[, kwargs[, dynamic_shapes]])."
            )
        sources[name] = Source(*parts)
    sources = {name: replace(x, decompositions=decompositions) for name, x in sources.items()}
    return compile_sources(sources, options, None, job.generator, calibration, job.raw_inputs)
