"""The stages from a model to TOSA MLIR. Verification runs that text, through linalg and IREE."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch_mlir import ir

from torchkiln import passes
from torchkiln.common.errors import KilnError
from torchkiln.common.files import temporary_folder
from torchkiln.common.options import Options
from torchkiln.dialect import Check
from torchkiln.frontend.export import Source
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.locations import Obstacle, refusal, source_line
from torchkiln.ir.program import Program, body_of, ops_in
from torchkiln.ir.rewrite import remove_dead_code, replace_uses
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering import tosa as lowering
from torchkiln.lowering.tosa import ops
from torchkiln.pipeline.packaging import package
from torchkiln.pipeline.stages import Listener, Stages
from torchkiln.pipeline.tracing import trace
from torchkiln.pipeline.verification import verify
from torchkiln.runtime.module import Module
from torchkiln.targets import find_target, iree, tosa


@dataclass
class Tosa:
    text: bytes
    twin: Module | None  # The same text, compiled for this CPU, if it was verified.


def compile_tosa(
    source: Source, options: Options, profile: str | None = None, listener: Listener | None = None
) -> Tosa:
    if options.weights or options.roundings or options.arch:
        raise KilnError(
            "--weights, --quantize, --precision and --arch do not apply to the target tosa."
        )
    stage, host = Stages(options, listener), find_target("cpu")
    with stage("export"):
        traced = trace({"main": source})
    with temporary_folder() as name:
        folder = Path(name)
        with stage.new_program() as program:
            with stage("import"):
                imported = traced.import_into_program()
                (signature,) = imported.signatures
                if signature.symbols:
                    raise KilnError(
                        "TOSA output needs static shapes. Set them with --input, and drop "
                        "--dynamic."
                    )
            with stage("raise"):
                stage.run(passes.RAISE)
                _drop_checks(program)
            with stage("fold"):
                stage.run(passes.FOLD + passes.FUSE_FOR_TOSA)
            with stage("lower"):
                stage.run(lowering.PASSES)
                if obstacles := [*imported.obstacles, *_leftovers(program)]:
                    raise refusal(obstacles, "tosa")
                iree.write_input(program.module, host, folder)
                text = tosa.convert(folder, profile, options.time_limit).read_bytes()
        if not options.verify:
            return Tosa(text, None)
        with stage("verify"):
            tosa.to_linalg(folder, options.time_limit)
            for spec in (*signature.inputs, *signature.outputs):
                spec.dtype = "i32" if spec.dtype == "i64" else spec.dtype
            traced.references["main"].is_narrowed = True
            twin = package(
                iree.compile_input(folder, host, options.time_limit),
                host,
                options,
                imported,
                program.summary(),
                {},
            )
            verify(twin, traced, replace(options, samples=False))
    return Tosa(text, twin)


def _drop_checks(program: Program) -> None:
    """TOSA cannot fail a call. An index out of range reads zero."""
    for op in ops_in(body_of(program.functions[0])):
        if op.name == Check.NAME:
            op.erase()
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
            op.erase()
        elif op.name.startswith("kiln."):
            yield Obstacle(op.name, line, reasons.get((op.name, line)))
