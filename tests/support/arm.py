"""Running a module's aarch64 code under QEMU, with IREE's own runtime for Arm."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from torch.utils import _pytree as pytree

from torchkiln.common.dtypes import BY_NAME, dtype_of
from torchkiln.common.torch_tensors import to_array, to_tensor
from torchkiln.runtime.call.arguments import rebuild

RUNNER = Path(__file__).parents[2] / "build/arm/iree/_runtime_libs/iree-run-module"
LIBRARIES = Path("/usr/aarch64-linux-gnu")
LEVELS = ("armv8-a", "armv8.2-a-dotprod", "armv8.6-a-i8mm")

needs_qemu = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and RUNNER.exists() and LIBRARIES.exists()),
    reason="it needs `make arm-runtime`, and Debian's qemu-user and libstdc++6-arm64-cross",
)


def run_on_arm(module, *inputs):
    return run_under(["qemu-aarch64", "-cpu", "max", "-L", LIBRARIES, RUNNER], module, inputs)


def run_under(runner, module, inputs):
    """Returns the flat outputs, from a command that ends in an `iree-run-module`."""
    with tempfile.TemporaryDirectory() as folder:
        module.save(Path(folder, "m.vmfb"))
        outputs = [Path(folder, f"out{i}.npy") for i in range(len(module.info["outputs"]))]
        command = [*runner, "--module=m.vmfb", "--device=local-sync", "--function=main"]
        for number, tensor in enumerate(inputs):
            array = to_array(tensor)
            array.tofile(Path(folder, f"in{number}.bin"))
            kind = "i1" if array.dtype == bool else dtype_of(array).mlir
            command.append(f"--input={'x'.join([*map(str, array.shape), kind])}=@in{number}.bin")
        command += [f"--output=@{file}" for file in outputs]
        command += ["--output="] * bool(module._entries["main"].signature.checks)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        dtypes = (BY_NAME[spec["dtype"]].numpy for spec in module.info["outputs"])
        return [to_tensor(np.load(x).view(dtype)) for x, dtype in zip(outputs, dtypes)]


def emulated(module, run=run_on_arm):
    """A function that stands for the module."""

    def call(*inputs):
        outputs = run(module, *pytree.tree_leaves(inputs))
        return rebuild(module._entries["main"].signature.result, outputs, {})

    return call
