"""GPU code that is compiled, assembled and read. `tests/cuda` runs that of newer NVIDIA cards."""

import pytest
import torch
from support.gpus import each_case, make
from support.helpers import build
from support.toolkit import assemble

import torchkiln
from torchkiln.targets import iree

QUICK = {"rms_norm", "residual_rms_norm", "group_norm", "softmax", "pdist", "attention", "resnet"}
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
        files = sorted(tmp_path.glob("*.ptx"))
        assert files
        return module, {file: file.read_text() for file in files}

    return run


@each_case(QUICK)
def test_an_older_card(generate, name, dtype, dynamic):
    module, kernels = generate("cuda", *make(name, dtype, dynamic), arch="sm_75")
    for file in kernels:
        assert not any(spills for spills, _ in assemble(file, "sm_75").values())
    if name in REDUCING:
        assert module.info["dispatches"] == 1
        assert "shfl.sync" in "".join(kernels.values())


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
    with pytest.raises(torchkiln.KilnError, match=r"at test_code.py:\d+: metal has no f64"):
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
