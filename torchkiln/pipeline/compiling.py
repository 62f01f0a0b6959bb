"""The stages of a compile, in order."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torchkiln import lowering, passes
from torchkiln.common.options import Options
from torchkiln.frontend.export import Source
from torchkiln.frontend.importer import Imported
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering import boundary, contracts
from torchkiln.pipeline.packaging import package
from torchkiln.pipeline.stages import Listener, Stages
from torchkiln.pipeline.support import refuse_unsupported
from torchkiln.pipeline.tracing import Traced, trace
from torchkiln.pipeline.verification import verify, verify_stand_in
from torchkiln.runtime.module import Module
from torchkiln.targets import Target, find_target, iree


def compile_sources(sources: Mapping[str, Source], options: Options, listener: Listener | None = None) -> Module:
    """Compile each source as the entry point of that name."""
    target, stage = find_target(options.target, options.cpu, options.arch), Stages(options, listener)
    with stage("export"):
        traced = trace(sources)
    module = build(traced, target, stage)
    with stage("verify"):
        runs_here = verify(module, traced, options)
    if not runs_here:
        # The portable lowering, for this machine's CPU, is the next best evidence.
        stand_in = replace(options, target="cpu", cpu="host", arch=None, portable=target.level is None or options.portable, samples=False, dump_ir=None)
        with stage("stand-in"):
            twin = build(traced, find_target("cpu"), Stages(stand_in))
            verify_stand_in(module, twin, traced, stand_in)
    return module


def build(traced: Traced, target: Target, stage: Stages) -> Module:
    options = stage.options
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        with stage.new_program() as program:
            imported = optimize(traced, program, target, stage)
            with stage("lower"):
                stage.run(lowerings(target, options))
                parameters = boundary.finalize(program, imported.signatures, options.weights is not None)
                iree.write_input(program.module, target, Path(folder))
            summary = program.summary()
        del program
        with stage("compile"):
            compiled = iree.compile_input(Path(folder), target, options.time_limit)
            return package(compiled, target, options, imported, summary, parameters)


def optimize(traced: Traced, program: Program, target: Target, stage: Stages) -> Imported:
    with stage("import"):
        imported = traced.import_into_program()
        signatures = imported.signatures
    with stage("raise"):
        stage.run(passes.RAISE)
        refuse_unsupported(program, imported.obstacles, target, stage.options)
        contracts.record_assumptions(program, signatures)
        contracts.return_checks(program, signatures)
    with stage("fold"):
        stage.run(passes.FOLD)
    with stage("fuse"):
        stage.run(passes.FUSE + (passes.QUANTIZE if stage.options.quantize else ()))
        contracts.record_work(program, signatures)
        contracts.record_overwrites(program, signatures)
    return imported


def lowerings(target: Target, options: Options) -> tuple[Pass, ...]:
    return lowering.for_cpu(target.level, options) if target.level else lowering.for_gpu(target.subgroup, options)
