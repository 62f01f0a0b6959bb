"""The stages from a traced model to a module, in order."""

import gc
from pathlib import Path

from torchkiln import lowering, passes
from torchkiln.common.files import temporary_folder
from torchkiln.frontend.importer import Imported
from torchkiln.ir.program import Program
from torchkiln.lowering import boundary, contracts
from torchkiln.pipeline import cache
from torchkiln.pipeline.packaging import package
from torchkiln.pipeline.stages import Stages
from torchkiln.pipeline.support import refuse_unsupported
from torchkiln.pipeline.tracing import Traced
from torchkiln.runtime.module import Module
from torchkiln.targets import Target, iree

_WORTH_COLLECTING = 32 << 20


def build(traced: Traced, target: Target, stage: Stages) -> Module:
    options = stage.options
    with temporary_folder() as folder:
        with stage.new_program() as program:
            with stage("import"):
                imported = traced.import_into_program()
                caches = options.cache and not options.dump_ir and not imported.obstacles
                key = cache.key_for(program, imported, target, options) if caches else None
            if key and (module := cache.fetch(key)):
                stage.announce("cached")
                return module
            with stage("raise"):
                stage.run(passes.RAISE)
                refuse_unsupported(program, imported.obstacles, target, options)
            optimize(program, imported, stage)
            with stage("lower"):
                lower(target, stage)
                parameters = boundary.finalize(
                    program, imported.signatures, options.weights is not None
                )
                iree.write_input(program.module, target, Path(folder))
            summary = program.summary()
            held_bytes = sum(array.nbytes for array in program.weights.arrays.values())
        del program
        if held_bytes > _WORTH_COLLECTING:
            gc.collect()  # Cycles hold the packed weights, and IREE is about to need as much again.
        with stage("compile"):
            compiled = iree.compile_input(Path(folder), target, options.time_limit)
            module = package(compiled, target, options, imported, summary, parameters)
    if key:
        cache.store(key, module)
    return module


def optimize(program: Program, imported: Imported, stage: Stages) -> None:
    with stage("fold"):
        contracts.record_assumptions(program, imported.signatures)
        contracts.return_checks(program, imported.signatures)
        stage.run(passes.FOLD)
    with stage("fuse"):
        options = stage.options
        stage.run(passes.FUSE + (passes.QUANTIZE if options.quantize else ()))
        if options.precision:
            # A CPU has no 16-bit arithmetic to gain from, only memory.
            on_cpu = (options.stands_in_for or options.target) == "cpu"
            stage.run(passes.for_precision(options.precision, only_weights=on_cpu))
        contracts.record_costs(program, imported.signatures)
        contracts.record_overwrites(program, imported.signatures)


def lower(target: Target, stage: Stages) -> None:
    if target.level:
        stage.run(lowering.for_cpu(target.level, stage.options))
    else:
        stage.run(lowering.for_gpu(target.gpu, stage.options))
