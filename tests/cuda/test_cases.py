"""Every operator and the small models, verified against eager as `compile` does it."""

import json

import pytest
import torch
from passes.test_op_samples import NAMES
from support import standin
from support.catalog import FAMILIES, check_family
from support.gpus import make
from support.helpers import assert_matches, check, slow
from support.op_samples import check_samples, samples_of
from torch import nn

import torchkiln
from benchmarks.gpu_cases import CASES
from torchkiln.cli import main

pytestmark = pytest.mark.usefixtures("exact_buffers")

MODELS = ("resnet", "bert", "llama")
ONE_DISPATCH = {name for name in CASES if name.endswith(("norm", "softmax", "shuffle"))}


def forms_of(name):
    quick = [("f32", name in MODELS), ("f16", True)]
    every = [(dtype, dynamic) for dtype in ("f32", "f16", "bf16") for dynamic in (False, True)]
    return [(name, *form) if form in quick else slow(name, *form) for form in every]


def kernels_run(module, inputs):
    """Ours, and IREE's."""
    names = {launch["kernel"] for launch in standin.launches_of(module, *inputs)}
    ours = module._engine.archive.metadata.kernels
    return {ours[name]["op"] for name in names & ours.keys()}, names - ours.keys()


@pytest.mark.parametrize(
    ("name", "dtype", "dynamic"), [x for name in CASES for x in forms_of(name)]
)
def test_matches_eager_on_our_kernels(ptx_files, name, dtype, dynamic):
    model, inputs, shapes = make(name, dtype, dynamic)
    module = torchkiln.compile(model, inputs, None, shapes, "cuda")
    assert module.info["verification"]["status"] == "verified"
    assert_matches(module, model, *inputs)
    ours, irees = kernels_run(module, inputs)
    assert ours
    assert not irees
    if name in ONE_DISPATCH:
        assert module.info["dispatches"] == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    check_family(family, {"target": "cuda"})


@pytest.mark.parametrize("name", NAMES)
def test_a_spread_of_pytorchs_samples(name):
    samples = samples_of(name)
    check_samples(name, samples[:: -(-len(samples) // 8)], target="cuda")


@pytest.mark.parametrize(
    ("name", "precision"), [("resnet", "f16"), ("bert", "f16"), ("llama", "bf16")]
)
def test_precision_puts_an_f32_model_on_tensor_cores(name, precision):
    model, inputs, _ = make(name, "f32", False)
    module = torchkiln.compile(model, inputs, target="cuda", precision=precision)
    outcome = module.info["verification"]
    assert (outcome["status"], outcome["precision"]) == ("verified", precision)
    assert 1e-5 < outcome["error"] < {"f16": 2e-3, "bf16": 2e-2}[precision]
    assert module(*inputs).dtype == torch.float32
    for launch in standin.launches_of(module, *inputs):
        if launch["kernel"].rpartition("_")[0] in ("matmul", "conv", "attention"):
            assert launch["instructions"]["mma"]


def test_f32_keeps_its_accuracy():
    model, x = nn.Linear(2048, 64), torch.randn(64, 2048)
    module = check(model, x, target="cuda")
    assert (module(x) - model.double()(x.double())).abs().max() < 4e-6


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("linear", "f16"), ("layer_norm", "f32"), ("resnet", "f16"), ("bert", "f32")],
)
def test_an_older_card_runs_the_portable_kernels(name, dtype):
    model, inputs, _ = make(name, dtype, False)
    ours, irees = kernels_run(check(model, *inputs, target="cuda", arch="sm_75"), inputs)
    assert ours
    assert not irees


SCRIPT = """import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.double() @ y.double().T

def build():
    return Net(32, 32), (torch.randn(20, 32),)
"""


@pytest.mark.parametrize(("arch", "declines_f64"), [("sm_80", True), ("sm_75", False)])
def test_explain_says_whose_code_runs(tmp_path, capsys, arch, declines_f64):
    (tmp_path / "net.py").write_text(SCRIPT)
    model, flags = f"{tmp_path / 'net.py'}:build", ["--target", "cuda", "--arch", arch, "--json"]
    assert main(["explain", model, *flags, "--dynamic", "x:0=2..9999"]) == 0
    report = json.loads(capsys.readouterr().out)
    matmuls = {
        key: [(x["source"], x["count"]) for x in report[key] if x["op"] == "matmul"]
        for key in ("tuned_kernels", "iree_kernels")
    }
    assert ("net.py:5", 1) in matmuls["tuned_kernels"]
    assert matmuls["iree_kernels"] == [("net.py:6", 1)] * declines_f64
    assert any("no kernel for f64" in x["message"] for x in report["near_misses"]) == declines_f64
