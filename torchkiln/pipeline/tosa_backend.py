"""The backend that writes TOSA MLIR. Verification runs that text, through linalg and IREE."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.files import temporary_folder
from torchkiln.common.options import Options
from torchkiln.dialect import Check, Define
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.locations import IllegalOp, refusal, source_line
from torchkiln.ir.program import Program, body_of, ops_in
from torchkiln.ir.rewrite import erase, remove_dead_code, replace_uses
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import LET
from torchkiln.lowering.host.globals import Detached
from torchkiln.lowering.tosa import ops
from torchkiln.pipeline.package import describe, package
from torchkiln.pipeline.progress import Progress
from torchkiln.pipeline.registry import Registry
from torchkiln.pipeline.stages import Importable, imported
from torchkiln.runtime.module import Module
from torchkiln.targets import find_target, iree, tosa


@dataclass
class Tosa:
    text: bytes
    twin: Module | None  # The same text, compiled for this CPU, if it was verified.


def build_tosa(
    model: Importable, options: Options, profile: str | None, progress: Progress
) -> Tosa:
    registry = Registry(host := find_target("cpu"), options)
    with imported(model, options, progress) as (runner, illegal_ops):
        program = runner.program
        with runner.stage("raise"):
            _require_static(program)
            runner.run(registry.steps("raise"))
            _drop_checks(program)
        with runner.stage("fold"):
            runner.run(registry.steps("fold", "fuse-tosa"))
        with runner.stage("lower"):
            runner.run(registry.steps("lower-tosa"))
        with progress.stage("compile", options.time_limit), temporary_folder() as name:
            if illegal_ops := [*illegal_ops, *_leftovers(program)]:
                raise refusal(illegal_ops, "tosa")
            iree.write_input(program.module, host, folder := Path(name))
            text = tosa.convert(folder, profile, options.time_limit).read_bytes()
            if not options.verify:
                return Tosa(text, None)
            tosa.to_linalg(folder, options.time_limit)
            code = iree.compile_input(iree.Invocation(folder, host, options.time_limit))
        (signature,) = program.interface.signatures
        for spec in (*signature.inputs, *signature.outputs):
            spec.dtype = "i32" if spec.dtype == "i64" else spec.dtype
        metadata = describe(program, host, registry.kernels)
        return Tosa(text, package(program, metadata, code, Detached(), options))


def _require_static(program: Program) -> None:
    if any(signature.symbols for signature in program.interface.signatures):
        raise KilnError(
            "TOSA output needs static shapes. Set them with --input, and drop --dynamic."
        )


def _drop_checks(program: Program) -> None:
    """Removes the checks, since TOSA cannot fail a call, and refuses the ops that need a host."""
    if hosts := [op for op in program.statements if op.name in (Define.NAME, LET)]:
        reason = "TOSA output has no control flow, and no size that depends on values"
        raise refusal([IllegalOp(x.name, source_line(x.location), reason) for x in hosts], "tosa")
    for op in ops_in(body_of(program.functions[0])):
        if op.name == Check.NAME:
            erase(op)
    remove_dead_code(program)


def _leftovers(program: Program) -> Iterator[IllegalOp]:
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
            yield IllegalOp(op.name, line, reasons.get((op.name, line)))
