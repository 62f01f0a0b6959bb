"""The backend that writes TOSA MLIR. Verification runs that text, through linalg and IREE."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch_mlir import ir

from torchkiln import passes
from torchkiln.common.errors import KilnError
from torchkiln.common.files import temporary_folder
from torchkiln.common.options import Options
from torchkiln.dialect import Check, Define
from torchkiln.driver.trace import trace
from torchkiln.frontend.export.capture import Source
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.locations import Obstacle, refusal, source_line
from torchkiln.ir.program import Program, body_of, ops_in
from torchkiln.ir.rewrite import Step, erase, remove_dead_code, replace_uses
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import LET
from torchkiln.lowering import tosa as lowering
from torchkiln.lowering.host.globals import Detached
from torchkiln.lowering.tosa import ops
from torchkiln.pipeline.build import build
from torchkiln.pipeline.package import package
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.stages import Pipeline
from torchkiln.runtime.module import Module
from torchkiln.targets import find_target, iree, tosa
from torchkiln.verify.calls import verify


@dataclass
class Tosa:
    text: bytes
    twin: Module | None  # The same text, compiled for this CPU, if it was verified.


@dataclass(frozen=True)
class TosaBackend:
    options: Options
    profile: str | None = None

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(
            {
                "raise": [
                    Step("require-static", "Refuse dynamic sizes", _require_static),
                    *passes.RAISE,
                    Step("drop-checks", "Let an index out of range read zero", _drop_checks),
                ],
                "fold": [*passes.FOLD, *passes.FUSE_FOR_TOSA],
                "lower": lowering.PASSES,
            }
        )

    def finish(self, program: Program, progress: Progress) -> Tosa:
        host, options = find_target("cpu"), self.options
        with progress.stage("compile", options.time_limit), temporary_folder() as name:
            if obstacles := [*program.obstacles, *_leftovers(program)]:
                raise refusal(obstacles, "tosa")
            iree.write_input(program.module, host, folder := Path(name))
            text = tosa.convert(folder, self.profile, options.time_limit).read_bytes()
            if not options.verify:
                return Tosa(text, None)
            tosa.to_linalg(folder, options.time_limit)
            code = iree.compile_input(iree.Job(folder, host, options.time_limit))
        (signature,) = program.signatures
        for spec in (*signature.inputs, *signature.outputs):
            spec.dtype = "i32" if spec.dtype == "i64" else spec.dtype
        return Tosa(text, package(program, code, Detached(), host, options))


def compile_tosa(
    source: Source, options: Options, profile: str | None = None, progress: Progress | None = None
) -> Tosa:
    if options.weights or options.roundings or options.arch:
        raise KilnError(
            "--weights, --quantize, --precision and --arch do not apply to the target tosa."
        )
    progress = progress or Progress()
    with progress.stage("export", options.time_limit):
        traced = trace({"main": source}, progress)
    result = build(traced, TosaBackend(options, profile), progress)
    if result.twin:
        with progress.stage("verify", options.time_limit):
            traced.references["main"].is_narrowed = True
            verify(result.twin, traced, replace(options, samples=False))
    return result


def _require_static(program: Program) -> None:
    if any(signature.symbols for signature in program.signatures):
        raise KilnError(
            "TOSA output needs static shapes. Set them with --input, and drop --dynamic."
        )


def _drop_checks(program: Program) -> None:
    """TOSA cannot fail a call, and has no host to find a size or to run a loop."""
    if hosts := [op for op in program.statements if op.name in (Define.NAME, LET)]:
        reason = "TOSA output has no control flow, and no size that depends on values"
        raise refusal([Obstacle(x.name, source_line(x.location), reason) for x in hosts], "tosa")
    for op in ops_in(body_of(program.functions[0])):
        if op.name == Check.NAME:
            erase(op)
    remove_dead_code(program)


def _leftovers(program: Program) -> Iterator[Obstacle]:
    reasons = {(remark.op, remark.source): remark.reason for remark in program.remarks}
    for op in ops_in(body_of(program.functions[0])):
        line = source_line(op.location)
        if op.name == WEIGHT:
            with ir.InsertionPoint(op):
                replace_uses(
                    weight := Tensor(op.result), ops.deliver(ops.fetch(weight), weight.type)
                )
            erase(op)
        elif op.name.startswith("kiln."):
            yield Obstacle(op.name, line, reasons.get((op.name, line)))
