"""Running a module's AMX and bf16 code on any x86 processor, through `x86_standin.c`."""

import functools
import subprocess
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from support.arm import run_under
from torchkiln.common import cpus

RUNNER = Path(find_spec("iree._runtime_libs").origin).with_name("iree-run-module")
HAS_AVX512 = cpus.runs_here(cpus.LEVELS["x86-64-v4-vnni"])


def amx_level():
    """The real level, or where there is no AVX-512 one with the same tiles and AVX2 around them."""
    real, avx2 = cpus.LEVELS["x86-64-v4-amx"], cpus.LEVELS["x86-64-v3"]
    machine = replace(real.machine, dot_product=None, bf16_product=None)
    features = "+amx-tile,+amx-int8,+amx-bf16"
    plainer = replace(real, llvm_cpu=avx2.llvm_cpu, llvm_features=features, machine=machine)
    return real if HAS_AVX512 else plainer


@functools.cache
def _library():
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_name("x86_standin.c")
    path = Path(folder.name, "standin.so")
    subprocess.run(
        ["gcc", "-O2", "-mfma", "-shared", "-fPIC", source, "-o", path, "-lm"], check=True
    )
    return path, folder


def run_on_standin(module, *inputs):
    return run_under(["env", f"LD_PRELOAD={_library()[0]}", RUNNER], module, inputs)
