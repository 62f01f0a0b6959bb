"""Running the stages of a compile, with their time limits, timings and IR dumps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.dialect import new_context
from torchkiln.ir.locations import IllegalOp
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Pass, Step
from torchkiln.pipeline.progress import Progress

Steps = Sequence[Pass | Step]


class Importable(Protocol):
    def import_into(self, program: Program) -> list[IllegalOp]:
        """Adds each entry point as a function, and returns the ops that could not be imported."""


@dataclass
class StageRunner:
    program: Program
    options: Options
    progress: Progress
    _done: int = 0

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times and limits its body, and dumps the IR that it leaves."""
        with self.progress.stage(name, self.options.time_limit):
            yield
        self._done += 1
        if self.options.dump_ir:
            _dump(self.program, self.options.dump_ir / f"{self._done}-{name}.mlir")

    def run(self, steps: Steps) -> None:
        for step in steps:
            with self.progress.timing(step.name):
                step.run(self.program)
            if self.options.verify_each:
                _verify(self.program, step.name)


@contextlib.contextmanager
def imported(
    model: Importable, options: Options, progress: Progress
) -> Iterator[tuple[StageRunner, list[IllegalOp]]]:
    """Runs the stage `import`. The new program is the current one inside the `with` block."""
    with Program(ir.Module.create(ir.Location.unknown(new_context()))).active() as program:
        runner = StageRunner(program, options, progress)
        with runner.stage("import"), progress.timing("import-graphs"):
            illegal_ops = model.import_into(program)
        yield runner, illegal_ops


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
