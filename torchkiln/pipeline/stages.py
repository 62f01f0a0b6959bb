"""A pipeline: named stages, each a list of steps. Compile, explain and opt all run one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Pass, Step
from torchkiln.pipeline.progress import Progress

Steps = Sequence[Pass | Step]


@dataclass(frozen=True)
class Pipeline:
    stages: Mapping[str, Steps]

    def without(self, name: str) -> Pipeline:
        stages = self.stages.items()
        return Pipeline({stage: [x for x in steps if x.name != name] for stage, steps in stages})

    def run(self, program: Program, options: Options, progress: Progress) -> None:
        for stage, steps in self.stages.items():
            with progress.stage(stage, options.time_limit):
                for step in steps:
                    with progress.timing(step.name):
                        step.run(program)
                    if options.verify_each:
                        _verify(program, step.name)
            program.stages_done += 1
            if options.dump_ir:
                _dump(program, options.dump_ir / f"{program.stages_done}-{stage}.mlir")


def _verify(program: Program, step: str) -> None:
    try:
        program.module.operation.verify()
    except ir.MLIRError as error:
        raise KilnError(f"{step} left invalid IR: {error.error_diagnostics[0].message}") from None


def _dump(program: Program, file: Path) -> None:
    text = program.module.operation.get_asm(
        large_elements_limit=64, enable_debug_info=True, use_local_scope=True
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise KilnError(f"cannot write IR to {file.parent}: {error.strerror}.") from None
