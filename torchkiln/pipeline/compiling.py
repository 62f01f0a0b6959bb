"""A whole compile: export, build, verify."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchkiln.common.errors import KilnError, MismatchError
from torchkiln.common.garbage import rarely_collecting
from torchkiln.common.options import Options
from torchkiln.frontend.export import Source
from torchkiln.pipeline.building import build
from torchkiln.pipeline.calibrating import Calibration, calibrate, check_request
from torchkiln.pipeline.closeness import closeness
from torchkiln.pipeline.divergence import diagnose
from torchkiln.pipeline.generating import equip, verify_generation
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.notices import give_notices
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.quantized_layers import verify_layers
from torchkiln.pipeline.tracing import Traced, trace
from torchkiln.pipeline.verification import Disagreement, verify
from torchkiln.runtime.module import Module, engine_of, entry_of

if TYPE_CHECKING:
    from torchkiln.frontend.generation.planning import Generator


def compile_sources(
    sources: Mapping[str, Source],
    options: Options,
    progress: Progress | None = None,
    generator: Generator | None = None,
    batches: Iterable[Any] | None = None,
) -> Module:
    """Compile each source as the entry point of that name. `batches` are for calibration."""
    backend, progress, calibration = IreeBackend(options), progress or Progress(), Calibration()
    if batches is not None:
        check_request(batches, options)
        if generator:
            raise KilnError("the task generate rounds each row as it runs. Leave calibration out.")
    with rarely_collecting():
        with progress.stage("export", options.time_limit):
            traced = trace(sources, progress)
        if batches is not None:
            with progress.stage("calibrate", options.time_limit):
                calibration = calibrate(traced, batches, options, progress)
                backend.ranges = calibration.ranges
        if options.roundings and options.verify:
            # Rounding would hide a fault, so the same build in floats is held to the limit.
            floats = replace(options, quantize=None, precision=None, samples=False, dump_ir=None)
            _build_verified(traced, generator, IreeBackend(floats), progress, calibration)
        module = _build_verified(traced, generator, backend, progress, calibration)
    give_notices(module, sources, options)
    return module


def _build_verified(
    traced: Traced,
    generator: Generator | None,
    backend: IreeBackend,
    progress: Progress,
    calibration: Calibration,
) -> Module:
    options, target = backend.options, backend.target
    module = twin = build(traced, backend, progress)
    metadata = engine_of(module).archive.metadata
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
        backend = IreeBackend(here, backend.ranges)
        with progress.stage("stand-in", options.time_limit):
            twin = build(traced, backend)
        _verify(twin, traced, generator, here, progress)
        if (error := twin.info["verification"].get("error")) is not None:
            metadata.verification["stand_in_error"] = error
        pairs = zip(metadata.entry_points, engine_of(twin).archive.metadata.entry_points)
        for signature, checked in pairs:  # Verifying may have ruled out empty sizes.
            signature.symbols = checked.symbols
    own = engine_of(twin).archive.metadata
    if metadata.quantization and own.quantization and own.verification["status"] == "verified":
        with progress.stage("measure", options.time_limit):
            metadata.quantization |= {
                "verified_ops": verify_layers(twin, traced, backend),
                "batches": len(calibration.kept),
                "outputs": own.quantization.get("outputs") or _closeness(twin, traced, calibration),
            }
    return module


def _closeness(module: Module, traced: Traced, calibration: Calibration) -> dict[str, Any]:
    """On the calibration data if there is some, and otherwise on the example."""
    reference, calls = traced.references["main"], calibration.kept
    if not calls:
        with reference.restoring_state():
            calls = [(example := reference.example or [], reference.run(example))]
    ours = (entry_of(module.new_state(), "main").run([*map(np.copy, x)])[0] for x, _ in calls)
    names = [spec.name for spec in entry_of(module, "main").signature.outputs]
    return closeness(names, zip(ours, (floats for _, floats in calls)))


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
