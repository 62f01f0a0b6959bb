"""`kiln opt`: running passes by name on MLIR text. Nothing here imports torch."""

import re
from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.dialect import new_context
from torchkiln.ir.locations import at_line
from torchkiln.ir.program import Program
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.registry import Registry
from torchkiln.pipeline.stages import StageRunner
from torchkiln.targets import find_target

_SPLIT = "// -----"


def registry_for(options: Options) -> Registry:
    """Returns the registry.

    Text has no calibration, so the first input's range is taken as -1 to 1.
    """
    return Registry(find_target("cpu", options.cpu), options, Statistics(bounds={0: (-1, 1)}))


def run_on_text(text: str, names: Sequence[str], options: Options, remarks: bool) -> str:
    outputs, errors, line = [], [], 0
    for piece in re.split(rf"^{_SPLIT}$", text, flags=re.M):
        registry = registry_for(options)
        steps = registry.steps(*names, "emit-kernels")
        try:
            # Blank lines keep the line numbers in messages true.
            program = Program(ir.Module.parse("\n" * line + piece, new_context()))
            with program.active():
                with (runner := StageRunner(program, options, Progress())).stage("opt"):
                    runner.run(steps)
                program.module.operation.verify()
            misses = (x for x in program.remarks if remarks and x.reason)
            comments = [
                f"// {x.pass_name}: {x.op}{at_line(x.source)}: {x.reason}\n" for x in misses
            ]
            outputs.append("".join(comments) + str(program.module))
        except ir.MLIRError as error:
            errors += [f"{_line_of(x.location)}{x.message}" for x in error.error_diagnostics]
        line += piece.count("\n")
    if errors:
        raise KilnError("\n".join(errors))
    return f"{_SPLIT}\n".join(outputs)


def _line_of(location: ir.Location) -> str:
    found = re.search(r'":(\d+):\d+', str(location))  # A diagnostic's location has no accessors.
    return f"line {found[1]}: " if found else ""
