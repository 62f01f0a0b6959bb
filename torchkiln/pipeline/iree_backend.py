"""The stages for the targets that IREE compiles: cpu, cuda, metal and vulkan."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchkiln.common.errors import KilnError
from torchkiln.common.files import temporary_folder
from torchkiln.common.gpus import TensorCoreGpu
from torchkiln.common.options import Options
from torchkiln.common.schedules import Choice
from torchkiln.ir.locations import IllegalOp
from torchkiln.ir.program import Program
from torchkiln.lowering.host import boundary
from torchkiln.lowering.host.globals import Detached
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.passes.quantize.layers import QuantizationReport
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.pipeline import cache, legality
from torchkiln.pipeline.package import describe, package
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.registry import Registry
from torchkiln.pipeline.stages import Importable, StageRunner, Steps, imported
from torchkiln.runtime.engine import Parameters
from torchkiln.runtime.module import Module
from torchkiln.targets import find_target, iree


@dataclass(frozen=True)
class Lowered:
    """A program whose ops have all become dispatches or linalg, and what the stages produced."""

    program: Program
    illegal_ops: list[IllegalOp]
    quantization: QuantizationReport
    kernels: KernelTable


class IreeBackend:
    def __init__(
        self, options: Options, calibration: Statistics | None = None, after_fusion: Steps = ()
    ) -> None:
        self.options, self.calibration = options, calibration or Statistics()
        self.target = find_target(options.target, options.cpu, options.arch)
        has_cores = isinstance(self.target.gpu, TensorCoreGpu) and not options.portable
        if options.precision == "tf32" and not (has_cores or options.stands_in_for):
            raise KilnError("TF32 needs --arch sm_80 or later, and not --portable.")
        self._after_fusion = after_fusion
        # What the latest build's kernel table recorded.
        self.fallbacks: list[tuple[str, str | None]] = []
        self.choices: list[Choice] = []

    def build(
        self, model: Importable, progress: Progress | None = None, lent: Parameters | None = None
    ) -> Module:
        """`lent` has the weights of a lower CPU level, which this build is to share."""
        options, progress = self.options, progress or Progress()
        registry = Registry(self.target, options, self.calibration)
        with imported(model, options, progress) as (runner, illegal_ops):
            lowered = self._lower(runner, registry, illegal_ops, refuses=True)
            self.fallbacks, self.choices = lowered.kernels.fallbacks, lowered.kernels.choices
            with progress.stage("lower", options.time_limit), progress.timing("detach-weights"):
                weights = boundary.finalize(
                    lowered.program,
                    external=options.weights is not None,
                    hoists=self.target.name == "cpu",
                    lent=lent.entries if lent else None,
                )
                legality.refuse_large_weights(self.target, weights)
                caches = options.cache and not options.dump_ir
                key = caches and cache.key_for(
                    lowered.program, lowered.kernels, self.target, options
                )
            if not (code := key and cache.fetch(key)):
                with runner.stage("emit"):
                    runner.run(registry.steps("emit-kernels"))
                with progress.stage("compile", options.time_limit):
                    code = self._compile(lowered, weights)
                if key:
                    cache.store(key, code)
            with progress.stage("link", options.time_limit):
                metadata = describe(lowered.program, self.target, lowered.kernels)
                if options.quantize:
                    metadata.quantization = lowered.quantization.as_json(options.quantize)
                return package(lowered.program, metadata, code, weights, options, lent)

    @contextlib.contextmanager
    def dry_run(self, model: Importable, progress: Progress) -> Iterator[Lowered]:
        """Runs every pass, even if some op cannot be compiled, but not IREE."""
        registry = Registry(self.target, self.options, self.calibration)
        with imported(model, self.options, progress) as (runner, illegal_ops):
            yield self._lower(runner, registry, illegal_ops, refuses=False)

    def _lower(
        self,
        runner: StageRunner,
        registry: Registry,
        illegal_ops: list[IllegalOp],
        *,
        refuses: bool,
    ) -> Lowered:
        program, target, options = runner.program, self.target, self.options
        with runner.stage("raise"):
            runner.run(registry.steps("raise"))
            illegal_ops = [*illegal_ops, *legality.with_lacking_dtypes(program, target)]
            if refuses and (illegal_ops or legality.is_sure_to_fail(program)):
                legality.refuse_unsupported(program, illegal_ops, target, options)
        with runner.stage("fold"):
            runner.run(registry.steps("add-checks", "fold"))
        with runner.stage("fuse"):
            fusion = "fuse" if options.portable else "fuse-cpu" if target.level else "fuse-gpu"
            runner.run([*registry.steps(fusion, *self._roundings(registry)), *self._after_fusion])
            runner.run(registry.steps("record-contracts"))
        with runner.stage("lower"):
            runner.run(registry.steps("lower-cpu" if target.level else "lower-gpu"))
        return Lowered(program, illegal_ops, registry.report, registry.kernels)

    def _roundings(self, registry: Registry) -> Iterator[str]:
        options = self.options
        if options.quantize and options.rounds_as_cpu:
            yield "narrow-caches"
        if options.quantize:
            yield f"quantize-{options.quantize}"
        machine = registry.machine_to_round_for()
        if options.precision == "tf32":
            yield from ["tf32-operands"] if options.stands_in_for else []  # Kernels round for CUDA.
        elif options.precision == "bf16" and machine and (machine.bf16_product or machine.has_amx):
            yield "bf16-products"
        elif options.precision:
            # Any other CPU has no 16-bit arithmetic to gain from, only memory.
            yield f"{options.precision}-{'weights' if options.rounds_as_cpu else 'operands'}"

    def _compile(self, lowered: Lowered, weights: Detached) -> iree.Code:
        program, target = lowered.program, self.target
        with temporary_folder() as folder:
            iree.write_input(program.module, target, Path(folder))
            job = iree.Invocation(
                Path(folder),
                target,
                self.options.time_limit,
                links=bool(weights.embedded),
                is_all_ours=boundary.is_all_ours(program),
                has_irees_kernels=boundary.has_irees_kernels(program),
                hoists=boundary.may_hoist(program, weights),
            )
            try:
                return iree.compile_input(job)
            except iree.CompilerError:
                legality.refuse_unsupported(program, lowered.illegal_ops, target, self.options)
                raise
