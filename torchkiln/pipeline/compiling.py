"""A whole compile: export, build, verify."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from torchkiln.common.errors import MismatchError
from torchkiln.common.garbage import rarely_collecting
from torchkiln.common.options import Options
from torchkiln.frontend.export import Source
from torchkiln.pipeline.building import build
from torchkiln.pipeline.divergence import diagnose
from torchkiln.pipeline.generating import equip, verify_generation
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.notices import give_notices
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.tracing import Traced, trace
from torchkiln.pipeline.verification import Disagreement, verify
from torchkiln.runtime.module import Module, engine_of

if TYPE_CHECKING:
    from torchkiln.frontend.generation.planning import Generator


def compile_sources(
    sources: Mapping[str, Source],
    options: Options,
    progress: Progress | None = None,
    generator: Generator | None = None,
) -> Module:
    """Compile each source as the entry point of that name."""
    backend, progress = IreeBackend(options), progress or Progress()
    with rarely_collecting():
        with progress.stage("export", options.time_limit):
            traced = trace(sources, progress)
        if options.roundings and options.verify:
            # Rounding would hide a fault, so the same build in floats is held to the limit.
            floats = replace(options, quantize=None, precision=None, samples=False, dump_ir=None)
            _build_verified(traced, generator, IreeBackend(floats), progress)
        module = _build_verified(traced, generator, backend, progress)
    give_notices(module, sources, options)
    return module


def _build_verified(
    traced: Traced, generator: Generator | None, backend: IreeBackend, progress: Progress
) -> Module:
    options, target = backend.options, backend.target
    module = build(traced, backend, progress)
    if not _verify(module, traced, generator, options, progress):
        # The portable lowering, on this machine's CPU, is the next best evidence.
        portable = options.portable or target.level is None
        here = replace(
            options,
            target="cpu",
            cpu="host",
            arch=None,
            portable=portable,
            stands_in_for=target.name,
            samples=False,
            dump_ir=None,
        )
        with progress.stage("stand-in", options.time_limit):
            twin = build(traced, IreeBackend(here))
        _verify(twin, traced, generator, here, progress)
        if (error := twin.info["verification"].get("error")) is not None:
            engine_of(module).archive.metadata.verification["stand_in_error"] = error
        pairs = zip(*(engine_of(x).archive.metadata.entry_points for x in (module, twin)))
        for signature, checked in pairs:  # Verifying may have ruled out empty sizes.
            signature.symbols = checked.symbols
    return module


def _verify(
    module: Module,
    traced: Traced,
    generator: Generator | None,
    options: Options,
    progress: Progress,
) -> bool:
    if generator:
        equip(module, generator)
    try:
        with progress.stage("verify", options.time_limit):
            runs_here = verify(module, traced, options)
            if generator and runs_here and options.verify:
                tolerance = None if options.roundings else traced.references["main"].tolerances[0]
                verify_generation(module, generator, tolerance)
            return runs_here
    except Disagreement as found:
        progress.announce("diagnose")
        raise MismatchError(
            "\n".join([str(found), *diagnose(found, module, traced, options)])
        ) from None
