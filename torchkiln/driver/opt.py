"""Running passes by name on MLIR text. Nothing here imports torch."""

import re
from collections.abc import Sequence

from torch_mlir import ir

from torchkiln import lowering, passes
from torchkiln.common.cpus import find_level
from torchkiln.common.dtypes import F64
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.gpus import Gpu, TensorCoreGpu
from torchkiln.common.options import Options
from torchkiln.dialect import new_context
from torchkiln.ir.locations import at_line
from torchkiln.ir.program import Program
from torchkiln.lowering import tosa
from torchkiln.lowering.kernels import executable
from torchkiln.passes.legalize import shape_assertions
from torchkiln.passes.quantize import input_ranges, steps_for
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.stages import Pipeline, Steps
from torchkiln.targets.compat import small_buffers

_SPLIT = "// -----"


def registry(cpu: str) -> dict[str, Steps]:
    emit = executable.STEP
    stages: dict[str, Steps] = {
        "raise": passes.RAISE,
        "assert-shapes": [shape_assertions.step_for(F64, small_buffers.MOST_BYTES)],
        "check-input-ranges": [input_ranges.step_for(Statistics(bounds={0: (-1, 1)}))],
        "fold": passes.FOLD,
        "fuse-cpu": passes.FUSE_FOR_CPU,
        "fuse-tosa": passes.FUSE_FOR_TOSA,
        "fuse": passes.FUSE,
        "quantize-weights": steps_for("int8-weights"),
        "quantize-int8": steps_for("int8"),
        "quantize-int4": steps_for("int4-weights"),
        "f16-weights": passes.for_precision("f16", only_weights=True),
        "f16-operands": passes.for_precision("f16", only_weights=False),
        "lower-cpu": [*lowering.for_cpu(find_level(cpu), Options()), emit],
        "lower-gpu": [*lowering.for_gpu(Gpu(), Options()), emit],
        "lower-cuda": [*lowering.for_gpu(TensorCoreGpu(), Options()), emit],
        "lower-tosa": tosa.PASSES,
        "lower-portable": lowering.PORTABLE,
    }
    steps = [step for steps in stages.values() for step in steps]
    steps += [part for step in passes.RAISE for part in step.parts]
    return {**{step.name: [step] for step in steps}, **stages}


def run_on_text(text: str, names: Sequence[str], options: Options, remarks: bool) -> str:
    known = registry(options.cpu)
    for name in names:
        if name not in known:
            raise KilnError(f"unknown pass '{name}'. {did_you_mean(name, known)}")
    pipeline = Pipeline({"opt": [step for name in names for step in known[name]]})
    outputs, errors, line = [], [], 0
    for piece in re.split(rf"^{_SPLIT}$", text, flags=re.M):
        try:
            # Blank lines keep the line numbers in messages true.
            program = Program(ir.Module.parse("\n" * line + piece, new_context()))
            with program.active():
                pipeline.run(program, options, Progress())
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
