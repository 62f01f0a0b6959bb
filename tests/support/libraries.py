"""Making a module's library, and running it from C."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import torchkiln
from torchkiln.common.dtypes import BY_NAME
from torchkiln.runtime.native.abi import TENSOR
from torchkiln.runtime.native.binding import packed

ARM_COMPILER = "aarch64-linux-gnu-gcc"
ARM_ROOT = "/usr/aarch64-linux-gnu"


def as_library(module, **options):
    with tempfile.TemporaryDirectory() as folder:
        module.save(Path(folder, "m.so"))
        return torchkiln.load(Path(folder, "m.so"), **options)


def run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"it needs {command[0]}")
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_c(source, folder, *arguments, compiler="gcc"):
    """Returns the program, which is built in the folder of its libraries and their headers."""
    program = Path(folder, f"{Path(source).stem}-{compiler}")
    warnings = "-Wall", "-Wextra", "-Werror"
    search = "-I.", "-Wl,-rpath,$ORIGIN"
    run(compiler, source, "-g", "-o", program, *warnings, *search, *arguments, cwd=folder)
    return program


def on_arm(cpu="max"):
    return "qemu-aarch64", "-cpu", cpu, "-L", ARM_ROOT


def call_from_c(library, inputs, emulator=(), compiler="gcc"):
    """Returns the outputs of `main`, from a process that has no Python in it."""
    folder, info = library.parent, torchkiln.runtime.module.read_archive(library).metadata
    specs = info.entry_points[0].outputs
    flags = f'-DHEADER="{library.stem}.h"', f"-DMODEL={info.library}", library.name
    program = compile_c(
        Path(__file__).with_name("call_library.c"), folder, *flags, compiler=compiler
    )
    arrays = [np.array(x, order="C") for x in inputs]
    records = (packed(x) + np.int64(x.nbytes).tobytes() + x.tobytes() for x in arrays)
    (folder / "inputs").write_bytes(b"".join(records))
    run(
        *emulator,
        program,
        str(len(arrays)),
        *(str(BY_NAME[x.dtype].bytes) for x in specs),
        cwd=folder,
    )
    with (folder / "outputs").open("rb") as file:
        outputs = []
        for spec in specs:
            _, _, rank, *shape = TENSOR.unpack(file.read(TENSOR.size))
            dtype, count = BY_NAME[spec.dtype].numpy, int(np.prod(shape[:rank]))
            outputs.append(
                np.frombuffer(file.read(count * dtype.itemsize), dtype).reshape(shape[:rank])
            )
        return outputs


def assert_same_bits(ours, theirs):
    assert [(x.dtype, x.shape, x.tobytes()) for x in ours] == [
        (x.dtype, x.shape, x.tobytes()) for x in theirs
    ]
