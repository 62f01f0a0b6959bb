"""Read the innermost loops of some layers' Arm code, and estimate their share of the FMA limit.

It needs LLVM's `llvm-mca`, which assumes that every load hits the first-level cache.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from benchmarks.gpu_cases import Call
from torchkiln.targets import iree

_PIPES = {"neoverse-n1": 2, "neoverse-v1": 4, "neoverse-v2": 4}  # That multiply vectors.
_ROWS, _IMAGE = (128, 768), (1, 64, 56, 56)
LAYERS: dict[str, tuple[nn.Module, tuple[int, ...], dict[str, Any]]] = {
    "linear": (nn.Linear(768, 768), _ROWS, {}),
    "convolution": (nn.Conv2d(64, 64, 3, 2, 1), _IMAGE, {}),
    "Winograd": (nn.Conv2d(64, 64, 3, 1, 1), _IMAGE, {}),
    "attention": (Call(lambda x: F.scaled_dot_product_attention(x, x, x)), (1, 4, 256, 64), {}),
    "int8 weights": (nn.Linear(768, 768), _ROWS, {"quantize": "int8-weights"}),
    "int8 linear": (nn.Linear(768, 768), _ROWS, {"quantize": "int8", "cpu": "armv8.2-a-dotprod"}),
}


@dataclass
class Loop:
    lines: list[str]

    @property
    def products(self) -> list[str]:
        return [line for line in self.lines if line.startswith(("fmla", "sdot"))]

    @property
    def registers(self) -> int:
        return len(set(re.findall(r"\b[vqsd](\d+)\b", " ".join(self.lines))))

    @property
    def spills(self) -> bool:
        return any("[sp" in line or "[x29" in line for line in self.lines)

    def share_of_limit(self, core: str) -> float:
        command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
        report = subprocess.check_output(command, input="\n".join(self.lines), text=True)
        cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 100
        return len(self.products) / _PIPES[core] / cycles


def _loops_in(assembly: str) -> Iterator[Loop]:
    for label, text in re.findall(r"^(\.LBB\w+):\n((?s:.*?))(?=^\.LBB|\Z)", assembly, re.MULTILINE):
        lines = re.findall(r"^\t([a-z].*)", text, re.MULTILINE)
        if ends := [i for i, line in enumerate(lines) if line.endswith(label)]:
            yield Loop(lines[: ends[0]])


def main_loops(name: str) -> list[Loop]:
    """Those with the most products."""
    (model, shape, options), original = LAYERS[name], iree.compile_input
    with tempfile.TemporaryDirectory() as folder:
        dump = [f"--iree-hal-dump-executable-intermediates-to={folder}"]
        with mock.patch.object(iree, "compile_input", lambda job: original(job, dump)):
            options = {"cpu": "armv8-a", **options}
            example = (torch.randn(shape),)
            torchkiln.compile(model, example, verify=False, samples=False, cache=False, **options)
        loops = [x for file in Path(folder).glob("*.s") for x in _loops_in(file.read_text())]
    most = max(len(loop.products) for loop in loops)
    return [loop for loop in loops if len(loop.products) == most]


def main() -> None:
    if not shutil.which("llvm-mca"):
        sys.exit("This needs llvm-mca on the PATH. It comes with LLVM's tools.")
    for name in LAYERS:
        for loop in main_loops(name):
            shares = ", ".join(f"{core} {loop.share_of_limit(core):.0%}" for core in _PIPES)
            print(f"{name}: {loop.registers} registers{', spills' * loop.spills}; {shares}")


if __name__ == "__main__":
    main()
