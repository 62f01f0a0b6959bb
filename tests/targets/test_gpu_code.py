"""CUDA and Metal code is compiled, assembled and read here. It is never run."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import build
from targets.gpus import each_case, make

import torchkiln
from torchkiln.targets import iree

QUICK = {"rms_norm", "residual_rms_norm", "group_norm", "softmax", "pdist", "attention", "resnet"}
MODELS = {"attention", "bert", "llama"}
REDUCING = {
    "rms_norm",
    "residual_rms_norm",
    "layer_norm",
    "group_norm",
    "instance_norm",
    "batch_norm",
    "softmax",
    "renorm",
}


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Compile, and return the module and the text of each kernel."""
    original = iree.compile_input
    dump = [f"--iree-hal-dump-executable-files-to={tmp_path}"]
    monkeypatch.setattr(iree, "compile_input", lambda *args: original(*args, dump))

    def run(target, model, inputs, shapes=None, **options):
        module = build(model, *inputs, dynamic=shapes, target=target, **options)
        files = sorted(tmp_path.glob("*.ptx" if target == "cuda" else "*.metal"))
        assert files
        return module, {file: file.read_text() for file in files}

    return run


def assemble(file, arch):
    package = find_spec("nvidia")
    folders = package.submodule_search_locations if package else []
    tool = next(
        (x for folder in folders for x in Path(folder).glob("*/bin/ptxas")), shutil.which("ptxas")
    )
    if not tool:
        pytest.skip("it needs ptxas, from the CUDA toolkit or the nvidia-cuda-nvcc-cu12 package")
    done = subprocess.run(
        [tool, "-v", f"-arch={arch}", file, "-o", file.with_suffix(".cubin")],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@each_case(QUICK)
def test_cuda(generate, name, dtype, dynamic):
    module, kernels = generate("cuda", *make(name, dtype, dynamic))
    for file in kernels:
        for arch in ("sm_80", "sm_90"):
            spills = re.findall(
                r"properties for (\w+)\n.* (\d+) bytes spill stores", assemble(file, arch)
            )
            # Outside the operator set, matmuls are as IREE makes them.
            assert {
                size for kernel, size in spills if not (name in MODELS and "matmul" in kernel)
            } == {"0"}
    if name in REDUCING:
        assert module.info["dispatches"] == 1
        assert "shfl.sync" in "".join(kernels.values())


@each_case(QUICK)
def test_metal(generate, name, dtype, dynamic):
    module, kernels = generate("metal", *make(name, dtype, dynamic))
    if name in REDUCING:
        assert module.info["dispatches"] == 1
        assert re.search("simd_(shuffle|sum)", "".join(kernels.values()))


def test_f16_matmuls_use_tensor_cores(generate):
    assert "mma.sync" in "".join(generate("cuda", *make("linear", "f16", False))[1].values())


@pytest.mark.parametrize(
    ("arch", "ptx"),
    [("sm_70", "sm_70"), ("sm_90", "sm_80"), ("sm_100", "sm_80"), ("sm_121", "sm_121")],
)
def test_each_card_gets_ptx_that_it_loads(generate, arch, ptx):
    module, kernels = generate("cuda", *make("rms_norm", "f32", False), arch=arch)
    assert module.info["hardware"] == {"arch": arch, "code": f"PTX for {ptx}"}
    assert all(f".target {ptx}" in text for text in kernels.values())


def test_metal_refuses_f64_by_line():
    with pytest.raises(torchkiln.KilnError, match=r"at test_gpu_code.py:\d+: metal has no f64"):
        build(lambda x: x.double().exp(), torch.ones(3), target="metal")


def test_a_module_for_a_missing_device_is_verified_on_the_cpu(tmp_path):
    model, inputs, _ = make("layer_norm", "bf16", False)
    torchkiln.compile(model, inputs, target="metal").save(tmp_path / "m.vmfb")
    module = torchkiln.load(tmp_path / "m.vmfb")
    if module.info["verification"]["status"] == "verified":
        pytest.skip("this machine has a Metal device")
    assert module.info["verification"]["stand_in_error"] < 0.06
    with pytest.raises(torchkiln.KilnError, match=r"no metal driver|cannot open the device"):
        module(*inputs)
