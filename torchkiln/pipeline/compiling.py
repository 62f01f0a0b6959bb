"""A whole compile: export, build, verify."""

from collections.abc import Mapping
from dataclasses import replace

from torchkiln.common.errors import MismatchError
from torchkiln.common.options import Options
from torchkiln.frontend.export import Source
from torchkiln.pipeline.building import build
from torchkiln.pipeline.divergence import diagnose
from torchkiln.pipeline.notices import give_notices
from torchkiln.pipeline.stages import Listener, Stages
from torchkiln.pipeline.tracing import Traced, trace
from torchkiln.pipeline.verification import Disagreement, verify
from torchkiln.runtime.module import Module, engine_of
from torchkiln.targets import Target, find_target


def compile_sources(
    sources: Mapping[str, Source], options: Options, listener: Listener | None = None
) -> Module:
    """Compile each source as the entry point of that name."""
    target = find_target(options.target, options.cpu, options.arch)
    stage = Stages(options, listener)
    with stage("export"):
        traced = trace(sources)
    if options.roundings and options.verify:
        # Rounding the weights would hide a fault, so the same build in floats is held to the limit.
        floats = replace(options, quantize=None, precision=None, samples=False, dump_ir=None)
        _build_verified(traced, target, floats, listener)
    module = _build_verified(traced, target, options, listener)
    give_notices(module, sources, options)
    return module


def _build_verified(
    traced: Traced, target: Target, options: Options, listener: Listener | None
) -> Module:
    stage = Stages(options, listener)
    module = build(traced, target, stage)
    if not _verify(module, traced, target, stage):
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
        host = find_target("cpu")
        with stage("stand-in"):
            twin = build(traced, host, Stages(here))
        _verify(twin, traced, host, Stages(here, listener))
        if (error := twin.info["verification"].get("error")) is not None:
            engine_of(module).archive.metadata.verification["stand_in_error"] = error
        pairs = zip(*(engine_of(x).archive.metadata.entry_points for x in (module, twin)))
        for signature, checked in pairs:  # Verifying may have ruled out empty sizes.
            signature.symbols = checked.symbols
    return module


def _verify(module: Module, traced: Traced, target: Target, stage: Stages) -> bool:
    try:
        with stage("verify"):
            return verify(module, traced, stage.options)
    except Disagreement as found:
        stage.announce("diagnose")
        raise MismatchError(
            "\n".join([str(found), *diagnose(found, module, traced, target, stage.options)])
        ) from None
