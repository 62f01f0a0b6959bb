"""torch-mlir's TOSA tools, each in a process of its own."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch_mlir._mlir_libs

from torchkiln.ir.locations import IllegalOp, refusal
from torchkiln.targets.tools import Diagnostic, run_tool

PROFILES = {None: "pro_int,pro_fp", "int": "pro_int", "fp": "pro_fp"}

_CONVERT = "func.func(torch-decompose-complex-ops),torch-backend-to-tosa-backend-pipeline"
_TIDY = (
    "func.func(tosa-narrow-i64-to-i32{aggressive-rewrite=true convert-function-boundaries=true}),"
    "canonicalize,cse"
)
_TO_LINALG = (
    "func.func(tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith{include-apply-rescale=true},"
    "tosa-to-tensor),canonicalize"
)


def _illegal_op(error: Diagnostic) -> IllegalOp:
    named = re.search(r"'((?:tosa|torch)\.[\w.]+)'(?: op (?:illegal: )?(.*))?", error.message)
    if named:
        return IllegalOp(named[1], error.line, (named[2] or "")[:160] or None)
    return IllegalOp("an op", error.line, error.message[:160])


def _run(command: Sequence[str], folder: Path, target: str, time_limit: float) -> None:
    status, errors = run_tool("the conversion to TOSA", command, folder, time_limit)
    if status:
        illegal_ops = list(map(_illegal_op, errors))
        raise refusal(illegal_ops or [IllegalOp("the model", None, "torch-mlir crashed")], target)


def _upstream(source: str, result: str, passes: str) -> list[str]:
    script = Path(__file__).with_name("upstream_opt.py")
    return [sys.executable, "-P", str(script), source, result, f"builtin.module({passes})"]


def convert(folder: Path, profile: str | None, time_limit: float) -> Path:
    """Finishes `module.mlirbc` with torch-mlir's conversion, and validates it. Returns the text."""
    tool = next(Path(torch_mlir._mlir_libs.__file__).parent.glob("torch-mlir-opt*"))
    flags = [f"--pass-pipeline=builtin.module({_CONVERT})", "--mlir-print-op-on-diagnostic=false"]
    _run(
        [str(tool), "module.mlirbc", "-o", "tosa.mlirbc", "--emit-bytecode", *flags],
        folder,
        "tosa",
        time_limit,
    )
    attach = f"tosa-attach-target{{profiles={PROFILES[profile]} level=none}}"
    passes = f"{_TIDY},{attach},tosa-validate{{strict-op-spec-alignment=true}}"
    target = f"TOSA's {profile} profile" if profile else "tosa"
    _run(_upstream("tosa.mlirbc", "tosa.mlir", passes), folder, target, time_limit)
    return folder / "tosa.mlir"


def to_linalg(folder: Path, time_limit: float) -> None:
    """Replaces `module.mlirbc` with the written TOSA text in a form that IREE reads."""
    _run(_upstream("tosa.mlir", "module.mlirbc", _TO_LINALG), folder, "the CPU", time_limit)
