"""The MSL that a Metal module holds, run on the stand-in, which also holds it to Metal's limits."""

import contextlib
import ctypes
import importlib.metadata
import math
import re
import subprocess
from pathlib import Path

import pytest
import torch
from passes.test_op_samples import NAMES
from support import metal
from support.catalog import FAMILIES, check_family
from support.drawn_cases import Case, check_together
from support.extremes import check_sines
from support.gpus import make
from support.helpers import assert_matches, build, check, slow
from support.op_samples import check_samples, samples_of

import torchkiln
from benchmarks.gpu_cases import CASES
from torchkiln.runtime.devices.hal import MetalDevice
from torchkiln.targets.compat import metal as amending


@pytest.fixture(autouse=True, scope="module")
def device():
    with metal.standing_in():
        yield


@pytest.mark.parametrize(
    ("dtype", "dynamic"), [("f32", False), ("f16", True), slow("f32", True), slow("bf16", False)]
)
def test_every_operator_and_model(dtype, dynamic):
    cases = []
    for name, case in CASES.items():
        model, inputs = make(name, dtype, False)[:2]
        axes = [case.dynamic * (dynamic and x.dim() == inputs[0].dim()) for x in inputs]
        cases.append(Case(model, inputs, axes))
        cases[-1].drawn = name
    check_together(cases, [{"target": "metal"}])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    check_family(family, {"target": "metal"})


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_spread_of_pytorchs_samples(name):
    samples = samples_of(name)
    refusal = pytest.raises(torchkiln.KilnError, match="metal has no f64")
    with refusal if samples[0].kwargs.get("dtype") is torch.float64 else contextlib.nullcontext():
        check_samples(name, samples[:: -(-len(samples) // 8)], target="metal")


def test_a_saved_module_is_verified_and_takes_large_inputs(tmp_path):
    model, inputs, shapes = make("renorm", "f16", True)
    torchkiln.compile(model, inputs, None, shapes, "metal").save(tmp_path / "m.vmfb")
    module = torchkiln.load(tmp_path / "m.vmfb")
    assert module.info["verification"]["status"] == "verified"
    assert_matches(module, model, torch.randn(300, 1024).half())


def masked(x, mask):
    scores = x * mask + -1e10 * (1 - mask)
    special = x / (mask - 1)
    return scores[:, :4], scores.softmax(1), (x + 1e10) - 1e10, special.isnan(), special.amax(1)


def test_masks_nan_and_infinity_survive_fast_math(monkeypatch):
    x, mask = torch.randn(3, 8), torch.arange(8).lt(4).float()
    x[0, 0], x[1, 7] = 0, -math.inf
    check(masked, x, mask, target="metal")
    with monkeypatch.context() as patch:
        patch.setattr(amending, "SAFE_MATH", "")
        module = build(masked, x, mask, target="metal")
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        assert_matches(module, masked, x, mask)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("threadgroup_barrier(", "(void)(", "not close"),
        (")._m0[", ")._m0[1 + ", "call failed"),
        ("float4, ", "float4, 9 * ", "static assertion"),
    ],
)
def test_the_stand_in_catches_a_planted_fault(monkeypatch, old, new, complaint):
    translate = metal._as_cpp

    def faulty(number, kernel):
        assert old in kernel.source
        kernel.source = kernel.source.replace(old, new)
        return translate(number, kernel)

    monkeypatch.setattr(metal, "_as_cpp", faulty)
    with pytest.raises((AssertionError, torchkiln.KilnError), match=complaint):
        check(lambda x: x @ x.T, torch.randn(64, 64), target="metal")


def test_sines_of_any_angle():
    check_sines(torch.float32, target="metal")


def test_every_buffer_is_declared_as_written(monkeypatch):
    """IREE's driver declares only those whose flag says otherwise. An upgrade must look again."""
    seen, amend = [], amending.binding_flags_in
    monkeypatch.setattr(amending, "binding_flags_in", lambda x: (seen.append(x), amend(x))[1])
    check(torch.add, torch.ones(9), torch.ones(9), target="metal")
    assert [seen[0][at] for at in amend(seen[0])] == [amending.IMMUTABLE] * 3
    assert importlib.metadata.version("iree-base-runtime") == "3.14.0"


def test_a_macos_that_would_use_fast_math_is_refused(monkeypatch):
    monkeypatch.setattr("platform.mac_ver", lambda: ("14.7", ("", "", ""), "arm64"))
    with pytest.raises(torchkiln.KilnError, match="Upgrade to macOS 15"):
        MetalDevice("metal")


def test_the_stand_in_runs_mlxs_gemm(tmp_path):
    """Nothing public says which thread holds which element of a fragment, but MLX relies on it."""
    here, headers = Path(__file__).parent, Path(__file__).parents[2] / "build/mlx/mlx/include"
    if not headers.exists():
        pytest.skip("it needs MLX's headers, from `make mlx-headers`")
    steel = "mlx/backend/metal/kernels/steel"
    replaced = dict.fromkeys(
        ("metal_simdgroup", "metal_simdgroup_matrix", f"{steel}/utils/type_traits.h"), ""
    )
    gemm = (headers / steel / "gemm/gemm.h").read_text()
    replaced[f"{steel}/gemm/gemm.h"] = re.sub(r"\[\[threadgroup\(\d\)]]", "", gemm)  # Not C++.
    for name, text in replaced.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    folders = (f"-I{x}" for x in (tmp_path, metal.HEADERS, headers))
    flags = ["-std=c++20", "-w", "-fpermissive", "-fno-strict-aliasing", "-shared", "-fPIC"]
    command = ["g++", *flags, *folders, here / "mlx_gemm.cc", "-o", tmp_path / "gemm.so"]
    subprocess.run(command, check=True)
    a, b, c = (torch.randint(-9, 9, x).float() for x in ((32, 64), (64, 32), (32, 32)))
    addresses = (ctypes.c_void_p(x.data_ptr()) for x in (a, b, c))
    assert ctypes.CDLL(tmp_path / "gemm.so").multiply(*addresses) == 0
    assert torch.equal(c, a @ b)
