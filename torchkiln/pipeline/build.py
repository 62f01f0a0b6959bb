"""From a traced model to what a backend makes of it."""

import contextlib
from collections.abc import Iterator
from typing import Protocol, TypeVar

from torch_mlir import ir

from torchkiln.common.options import Options
from torchkiln.dialect import new_context
from torchkiln.driver.trace import Traced
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Step
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.stages import Pipeline

_Product = TypeVar("_Product", covariant=True)


class Backend(Protocol[_Product]):
    """All that differs from one target to another."""

    @property
    def options(self) -> Options: ...

    @property
    def pipeline(self) -> Pipeline:
        """From torch ops to what `finish` takes."""

    def finish(self, program: Program, progress: Progress) -> _Product: ...


@contextlib.contextmanager
def lowered(
    traced: Traced, pipeline: Pipeline, options: Options, progress: Progress
) -> Iterator[Program]:
    importing = Step("import-graphs", "Import each entry point", traced.import_into)
    with Program(ir.Module.create(ir.Location.unknown(new_context()))).active() as program:
        Pipeline({"import": [importing], **pipeline.stages}).run(program, options, progress)
        yield program


def build(traced: Traced, backend: Backend[_Product], progress: Progress | None = None) -> _Product:
    progress = progress or Progress()
    with lowered(traced, backend.pipeline, backend.options, progress) as program:
        return backend.finish(program, progress)
