"""A whole compile to TOSA: export, convert, verify."""

from dataclasses import replace

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.driver.trace import trace
from torchkiln.frontend.sources.source import Source
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.tosa_backend import Tosa, build_tosa
from torchkiln.verify.calls import verify


def compile_tosa(
    source: Source, options: Options, profile: str | None = None, progress: Progress | None = None
) -> Tosa:
    if options.weights or options.roundings or options.arch:
        raise KilnError(
            "--weights, --quantize, --precision and --arch do not apply to the target tosa."
        )
    progress = progress or Progress()
    with progress.stage("export", options.time_limit):
        traced = trace({"main": source}, progress)
    result = build_tosa(traced, options, profile, progress)
    if result.twin:
        with progress.stage("verify", options.time_limit):
            traced.references["main"].is_narrowed = True
            verify(result.twin, traced, replace(options, samples=False))
    return result
