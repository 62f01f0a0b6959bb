"""A whole compile: export, build, verify."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchkiln.common.cpus import find_level, runs_here
from torchkiln.common.errors import MismatchError
from torchkiln.common.garbage_collection import rarely_collecting
from torchkiln.common.options import Options
from torchkiln.driver.calibration import Calibration, calibrate, check_request, takes_texts
from torchkiln.driver.levels import options_by_level, weights_to_lend
from torchkiln.driver.notices import give_notices, name_fallbacks
from torchkiln.driver.text_calibration import calibrate_on_text
from torchkiln.driver.trace import trace
from torchkiln.frontend.compat.quiet import one_at_a_time
from torchkiln.frontend.sources.source import Source
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.progress import Progress
from torchkiln.runtime.engine import Parameters, can_run
from torchkiln.runtime.format.levels import add_level
from torchkiln.runtime.format.metadata import Metadata
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.tuning.hardware import require_device
from torchkiln.tuning.store import with_stored_schedules
from torchkiln.tuning.tuner import tune
from torchkiln.verify.bisect import diagnose
from torchkiln.verify.calls import verify
from torchkiln.verify.comparison import Disagreement
from torchkiln.verify.generation import divergence, equip, verify_generation
from torchkiln.verify.quantization import loss
from torchkiln.verify.quantization.layers import verify_layers
from torchkiln.verify.sample_selection import store_samples
from torchkiln.verify.traced import Traced

if TYPE_CHECKING:
    from torchkiln.frontend.huggingface.generation.entry_points import Generator
    from torchkiln.frontend.huggingface.raw_inputs import RawInputs


def compile_sources(
    sources: Mapping[str, Source],
    options: Options,
    progress: Progress | None = None,
    generator: Generator | None = None,
    batches: Iterable[Any] | None = None,
    raw_inputs: RawInputs | None = None,
) -> Module:
    """Compiles each source as the entry point of that name. `batches` are for calibration."""
    options, *higher = map(with_stored_schedules, options_by_level(options))
    if options.tune:
        require_device(options)
    backend, progress, calibration = IreeBackend(options), progress or Progress(), Calibration()
    if batches is not None:
        check_request(batches, options, generator)
    with one_at_a_time(), rarely_collecting():
        with progress.stage("export", options.time_limit):
            traced = trace(sources, progress)
        if generator and takes_texts(options, generator):
            calibration = calibrate_on_text(generator, batches or (), progress, options.time_limit)
        elif batches is not None:
            with progress.stage("calibrate", options.time_limit):
                calibration = calibrate(traced, batches, options, progress)
        backend.calibration = calibration.statistics
        if options.roundings and options.verify:
            # Rounding would hide a fault, so the same build in floats is held to the limit.
            floats = replace(options, quantize=None, precision=None, samples=False, dump_ir=None)
            _build_verified(traced, generator, IreeBackend(floats), progress, calibration)
        traced.references["main"].bounds = calibration.statistics.bounds
        if options.tune:
            with progress.stage("tune", options.tune + options.time_limit):
                backend = IreeBackend(tune(traced, backend, progress), backend.calibration)
        module = _build_verified(traced, generator, backend, progress, calibration)
        if higher:
            module = _with_levels(module, higher, traced, generator, progress, calibration)
    if raw_inputs:
        archive = engine_of(module).archive
        raw_inputs = raw_inputs.fitted_to(entry_of(module, "main").signature)
        archive.metadata.task = raw_inputs.task
        archive.store_tokenizer(raw_inputs.tokenizer)
    give_notices(module, sources, options)
    name_fallbacks(backend.fallbacks)
    return module


def _with_levels(
    module: Module,
    levels: Sequence[Options],
    traced: Traced,
    generator: Generator | None,
    progress: Progress,
    calibration: Calibration,
) -> Module:
    """Adds code for more capable CPUs. Each level that runs here is verified as the first was."""
    engine = engine_of(module)
    lent, first = weights_to_lend(engine), engine.archive.metadata.verification
    for options in levels:
        backend = IreeBackend(replace(options, samples=False), calibration.statistics)
        if runs_here(find_level(options.cpu)):
            built = _build_verified(traced, generator, backend, progress, calibration, lent)
        else:
            built = backend.build(traced, progress, lent)
            _verify(built, traced, generator, options, progress)
            if (error := first.get("error", first.get("stand_in_error"))) is not None:
                engine_of(built).archive.metadata.verification["stand_in_error"] = error
        add_level(engine.archive, engine_of(built).archive)
    return Module(engine.renewed())


def _build_verified(
    traced: Traced,
    generator: Generator | None,
    backend: IreeBackend,
    progress: Progress,
    calibration: Calibration,
    lent: Parameters | None = None,
) -> Module:
    options, module = backend.options, backend.build(traced, progress, lent)
    metadata = engine_of(module).archive.metadata
    has_run = _verify(module, traced, generator, options, progress)
    runner = module if options.verify else None
    is_cpus_own = options.target == "cpu" and can_run(engine_of(module).archive)
    # What a lossy build should give cannot come from eager, nor from the GPU that it is to check.
    needs_results = options.samples and bool(options.roundings)
    twin, twins_backend = module, backend
    if not has_run or (needs_results and not is_cpus_own):
        twins_backend = stand_in_for(backend)
        with progress.stage("stand-in", options.time_limit):
            runner = twin = twins_backend.build(traced)
    if not has_run:
        _verify(twin, traced, generator, twins_backend.options, progress)
        metadata.verification["stand_in_error"] = twin.info["verification"]["error"]
    if options.roundings and options.verify and traced.references["main"].example is not None:
        with progress.stage("measure", options.time_limit):
            measured = (module, backend) if has_run else (twin, twins_backend)
            _measure(metadata, *measured, traced, calibration)
            if generator and calibration.held_out and metadata.quantization:
                texts = calibration.held_out
                metadata.quantization["text"] = divergence(measured[0], generator.oracle, texts)
    if options.samples:
        with progress.stage("samples", options.time_limit):
            store_samples(module, twin if needs_results else runner, traced, options)
    return module


def stand_in_for(backend: IreeBackend) -> IreeBackend:
    """Returns a backend for the same graph on this CPU.

    For a GPU, it uses the portable lowering.
    """
    options, level = backend.options, backend.target.level
    here = replace(
        options,
        target="cpu",
        cpu="host",
        arch=None,
        portable=options.portable or level is None,
        machine=None if options.schedules else options.machine,
        picker=options.picker if level else None,
        stands_in_for=options.target,
        rounds_for=options.rounds_for or options.machine or (level.machine if level else None),
        packs_at_start=False,
        samples=False,
        dump_ir=None,
    )
    return IreeBackend(here, backend.calibration)


def _measure(
    metadata: Metadata, ran: Module, backend: IreeBackend, traced: Traced, calibration: Calibration
) -> None:
    options, own = backend.options, engine_of(ran).archive.metadata.quantization
    report = {}
    # A decoder's example reads a cache that nothing has filled. Its prompt was judged instead.
    if metadata.generation is None:
        report = loss.on_examples(ran, traced, options)
        metadata.verification["loss"] = {name: found["loss"] for name, found in report.items()}
    if calibration.kept:
        report = loss.on_batches(ran, calibration.kept, options)
    if metadata.quantization and own:
        metadata.quantization |= {
            "verified_ops": verify_layers(ran, traced, backend),
            "batches": len(calibration.kept),
            "outputs": own.get("outputs") or report,
        }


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
            has_run = verify(module, traced, options)
            if generator and has_run and options.verify:
                tolerance = traced.references["main"].tolerances[0]
                verify_generation(module, generator, tolerance, options)
            return has_run
    except Disagreement as found:
        progress.announce("diagnose")
        raise MismatchError(
            "\n".join([str(found), *diagnose(found, module, traced, options)])
        ) from None
