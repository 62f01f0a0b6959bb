"""The backend for the targets that IREE compiles: cpu, cuda, metal and vulkan."""

from functools import partial
from pathlib import Path

from torchkiln import lowering, passes
from torchkiln.analysis import contracts
from torchkiln.common.dtypes import F32, F64
from torchkiln.common.files import temporary_folder
from torchkiln.common.options import Options
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Step
from torchkiln.lowering.host import boundary
from torchkiln.lowering.kernels import executable
from torchkiln.passes.legalize import checks, shape_assertions
from torchkiln.passes.quantize import input_ranges, kv_cache, steps_for
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.pipeline import cache, legality
from torchkiln.pipeline.package import package
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.stages import Pipeline, Steps
from torchkiln.runtime.module import Module
from torchkiln.targets import find_target, iree

REFUSING = "refuse-obstacles"


class IreeBackend:
    def __init__(
        self, options: Options, calibration: Statistics | None = None, more: Steps = ()
    ) -> None:
        """`more` run once all is fused and rounded."""
        self.options, self.calibration, self._more = options, calibration or Statistics(), more
        self.target = find_target(options.target, options.cpu, options.arch)

    @property
    def pipeline(self) -> Pipeline:
        lacking = partial(legality.note_lacking_dtypes, self.target)
        refusing = partial(legality.refuse_known, self.target, self.options)
        has_cpu_kernels = self.target.level and not self.options.portable
        fusing = passes.FUSE_FOR_CPU if has_cpu_kernels else passes.FUSE
        caching = [kv_cache.STEP] if self.options.quantize and self._is_for_cpu else []
        return Pipeline(
            {
                "raise": [
                    *passes.RAISE,
                    Step("find-obstacles", "Note the dtypes that the target lacks", lacking),
                    Step(REFUSING, "Stop if an op is sure not to compile", refusing),
                ],
                "fold": [
                    contracts.RULES,
                    shape_assertions.step_for(
                        F32 if "f64" in self.target.lacks else F64, self.target.most_bytes
                    ),
                    input_ranges.step_for(self.calibration),
                    checks.STEP,
                    *passes.FOLD,
                ],
                "fuse": [
                    *fusing,
                    *caching,
                    *self._rounding,
                    *self._more,
                    contracts.COSTS,
                    contracts.OVERWRITES,
                ],
                "lower": self._lowering,
            }
        )

    @property
    def _is_for_cpu(self) -> bool:
        return (self.options.stands_in_for or self.options.target) == "cpu"

    @property
    def _rounding(self) -> Steps:
        options = self.options
        level = self.target.level
        own = options.rounds_for or options.machine
        machine, ranges = (
            (own or level.machine) if level and self._is_for_cpu else None,
            self.calibration.ranges,
        )
        steps = steps_for(options.quantize, machine, ranges) if options.quantize else ()
        # A CPU has no 16-bit arithmetic to gain from, only memory.
        if options.precision:
            steps += passes.for_precision(options.precision, only_weights=self._is_for_cpu)
        return steps

    @property
    def _lowering(self) -> Steps:
        if self.target.level:
            return lowering.for_cpu(self.target.level, self.options)
        return lowering.for_gpu(self.target.gpu, self.options)

    def finish(self, program: Program, progress: Progress) -> Module:
        options = self.options
        with progress.stage("lower", options.time_limit), progress.timing("detach-weights"):
            weights = boundary.finalize(program, external=options.weights is not None)
            legality.refuse_large_weights(self.target, weights)
            caches = options.cache and not options.dump_ir
            key = cache.key_for(program, self.target, options) if caches else None
        code = key and cache.fetch(key)
        if not code:
            code = self._compile(program, progress, links=bool(weights.embedded))
            if key:
                cache.store(key, code)
        with progress.stage("link", options.time_limit):
            return package(program, code, weights, self.target, options)

    def _compile(self, program: Program, progress: Progress, *, links: bool) -> iree.Code:
        options, target = self.options, self.target
        Pipeline({"emit": [executable.STEP]}).run(program, options, progress)
        with progress.stage("compile", options.time_limit), temporary_folder() as folder:
            iree.write_input(program.module, target, Path(folder))
            job = iree.Job(
                Path(folder),
                target,
                options.time_limit,
                links=links,
                is_all_ours=boundary.is_all_ours(program),
                has_irees_kernels=boundary.has_irees_kernels(program),
                hoists=boundary.may_hoist(program),
            )
            try:
                return iree.compile_input(job)
            except iree.CompilerError:
                legality.refuse_unsupported(target, options, program)
                raise
