"""torch-mlir's TOSA tools, each in a process of its own."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path, PurePath

import torch_mlir._mlir_libs

from torchkiln.common.errors import KilnError
from torchkiln.ir.locations import Obstacle, refusal

PROFILES = {None: "pro_int,pro_fp", "int": "pro_int", "fp": "pro_fp"}

_CONVERT = "func.func(torch-decompose-complex-ops),torch-backend-to-tosa-backend-pipeline"
_TIDY = "func.func(tosa-narrow-i64-to-i32{aggressive-rewrite=true convert-function-boundaries=true}),canonicalize,cse"
_TO_LINALG = "func.func(tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith{include-apply-rescale=true},tosa-to-tensor),canonicalize"
_ERROR = re.compile(r"^(?:(.*?):(\d+):\d+: |.*?: )?error: (.*)", re.M)


def _run(source: Path, result: Path, passes: str, target: str, time_limit: float, flags: Sequence[str] = ()) -> None:
    tool = next(Path(torch_mlir._mlir_libs.__file__).parent.glob("torch-mlir-opt*"))
    command = [str(tool), source.name, "-o", result.name, f"--pass-pipeline=builtin.module({passes})", "--mlir-print-op-on-diagnostic=false", *flags]
    try:
        done = subprocess.run(command, cwd=source.parent, capture_output=True, timeout=time_limit)
    except subprocess.TimeoutExpired:
        raise KilnError(f"torch-mlir-opt ran past the limit of {time_limit:g} s. Raise it with --time-limit.") from None
    if done.returncode:
        obstacles = []
        for file, line, message in _ERROR.findall(done.stderr.decode(errors="replace")):
            named = re.search(r"'((?:tosa|torch)\.[\w.]+)'(?: op (?:illegal: )?(.*))?", message)
            place = f"{PurePath(file).name}:{line}" if file and line != "0" else None
            obstacles.append(Obstacle(named[1], place, (named[2] or "")[:160] or None) if named else Obstacle("an op", place, message[:160]))
        raise refusal(obstacles or [Obstacle("the model", None, "torch-mlir crashed")], target)


def convert(folder: Path, profile: str | None, time_limit: float) -> Path:
    """Finish `module.mlirbc` with torch-mlir's own conversion, and validate it. Returns the text."""
    whole, text = folder / "tosa.mlirbc", folder / "tosa.mlir"
    _run(folder / "module.mlirbc", whole, f"{_CONVERT},{_TIDY}", "tosa", time_limit, ["--emit-bytecode"])
    validate = f"tosa-attach-target{{profiles={PROFILES[profile]} level=none}},tosa-validate{{strict-op-spec-alignment=true}}"
    _run(whole, text, validate, f"TOSA's {profile} profile" if profile else "tosa", time_limit)
    return text


def to_linalg(folder: Path, time_limit: float) -> None:
    """Replace `module.mlirbc` with the written TOSA text in a form that IREE reads."""
    _run(folder / "tosa.mlir", folder / "module.mlirbc", _TO_LINALG, "the CPU", time_limit, ["--emit-bytecode"])
