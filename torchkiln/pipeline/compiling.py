"""The stages of a compile, in order."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from torchkiln import passes
from torchkiln.common.options import Options
from torchkiln.frontend.export import Source
from torchkiln.lowering import boundary, contracts, lowerings
from torchkiln.pipeline.packaging import package
from torchkiln.pipeline.stages import Listener, Stages
from torchkiln.pipeline.support import refuse_unsupported
from torchkiln.pipeline.tracing import trace
from torchkiln.pipeline.verification import verify
from torchkiln.runtime.module import Module
from torchkiln.targets import find_target, iree


def compile_sources(sources: Mapping[str, Source], options: Options, listener: Listener | None = None) -> Module:
    """Compile each source as the entry point of that name."""
    target, stage = find_target(options.target, options.cpu, options.arch), Stages(options, listener)
    with tempfile.TemporaryDirectory(prefix="kiln-") as name:
        folder = Path(name)
        with stage("export"):
            traced = trace(sources)
        with stage.new_program() as program:
            with stage("import"):
                imported = traced.import_into_program()
                signatures = imported.signatures
            with stage("raise"):
                stage.run(passes.RAISE)
                refuse_unsupported(program, imported.obstacles, target, options)
                contracts.record_assumptions(program, signatures)
                contracts.return_checks(program, signatures)
            with stage("fold"):
                stage.run(passes.FOLD)
            with stage("fuse"):
                stage.run(passes.FUSE)
                contracts.record_work(program, signatures)
                contracts.record_overwrites(program, signatures)
            with stage("lower"):
                stage.run(lowerings(target.level, options))
                parameters = boundary.finalize(program, signatures, options.weights is not None)
                iree.write_input(program.module, target, folder)
            summary = program.summary()
        del program
        with stage("compile"):
            compiled = iree.compile_input(folder, target, options.time_limit)
            module = package(compiled, target, options, imported, summary, parameters)
    with stage("verify"):
        verify(module, traced, options)
    return module
