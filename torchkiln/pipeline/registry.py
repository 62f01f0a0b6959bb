"""The one registry of passes, by name. Compile, explain and `kiln opt` all take them from here."""

import functools
from dataclasses import dataclass, field

from torchkiln import lowering, passes
from torchkiln.analysis import contracts
from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32, F64
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.gpus import TensorCoreGpu
from torchkiln.common.options import QUANTIZATIONS, Options
from torchkiln.ir.rewrite import Step
from torchkiln.lowering import tosa
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.passes import quantize
from torchkiln.passes.legalize import checks, shape_assertions
from torchkiln.passes.quantize import input_ranges, kv_cache, precision
from torchkiln.passes.quantize.layers import QuantizationReport
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.pipeline.stages import Steps
from torchkiln.targets import Target


@dataclass(frozen=True)
class Registry:
    """Makes passes for one compile. `report` and `kernels` collect what those passes produce."""

    target: Target
    options: Options
    calibration: Statistics = field(default_factory=Statistics)
    report: QuantizationReport = field(default_factory=QuantizationReport)
    kernels: KernelTable = field(default_factory=KernelTable)

    def groups(self) -> dict[str, Steps]:
        """Returns each sequence of passes that a stage can be made of."""
        target, options, kernels = self.target, self.options, self.kernels
        real = F32 if "f64" in target.lacks else F64
        groups: dict[str, Steps] = {
            "raise": passes.TORCH_TO_KILN,
            "add-checks": [
                contracts.GUARDS,
                shape_assertions.step_for(real, target.most_bytes),
                input_ranges.step_for(self.calibration),
                checks.STEP,
            ],
            "fold": passes.FOLD,
            "fuse-cpu": passes.FUSE_FOR_CPU,
            "fuse-gpu": passes.FUSE_FOR_GPU,
            "fuse-tosa": passes.FUSE_FOR_TOSA,
            "fuse": passes.FUSE,
            "narrow-caches": [kv_cache.STEP],
            "record-contracts": [contracts.COSTS, contracts.OVERWRITES],
        }
        for scheme in QUANTIZATIONS:
            groups[f"quantize-{scheme}"] = quantize.steps_for(
                scheme, self.report, self.machine_to_round_for(), self.calibration
            )
        for dtype in ("f16", "bf16"):
            groups[f"{dtype}-weights"] = passes.for_precision(dtype, "weights")
            groups[f"{dtype}-operands"] = passes.for_precision(dtype, "operands")
        groups["bf16-products"] = passes.for_precision("bf16", "products")
        groups["tf32-operands"] = [precision.AS_TF32]
        if target.level:
            groups["lower-cpu"] = lowering.for_cpu(target.level, options, kernels)
        card = target.gpu if isinstance(target.gpu, TensorCoreGpu) else TensorCoreGpu()
        return groups | {
            "lower-gpu": lowering.for_gpu(target.gpu, options, kernels),
            "lower-cuda": lowering.for_gpu(card, options, kernels),
            "lower-tosa": tosa.PASSES,
            "lower-portable": lowering.PORTABLE,
            "emit-kernels": [Step("emit-kernels", "Write each kernel's code", kernels.emit_all)],
        }

    @functools.cached_property
    def by_name(self) -> dict[str, Steps]:
        """The groups, and each pass in them by itself."""
        groups = self.groups()
        steps = [step for group in groups.values() for step in group]
        steps += [part for step in passes.TORCH_TO_KILN for part in step.parts]
        return {step.name: [step] for step in steps} | groups

    def steps(self, *names: str) -> Steps:
        for name in names:
            if name not in self.by_name:
                raise KilnError(f"unknown pass '{name}'. {did_you_mean(name, self.by_name)}")
        return [step for name in names for step in self.by_name[name]]

    def machine_to_round_for(self) -> Machine | None:
        options, level = self.options, self.target.level
        if level is None or not options.rounds_as_cpu:
            return None
        return options.rounds_for or options.machine or level.machine
