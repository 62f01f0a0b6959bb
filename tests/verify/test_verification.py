"""Verification can fail: on a side that the example skips, at size 0, and after rounding."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from promises.test_values import plant  # noqa: F401
from support.checkpoints import small_model
from support.helpers import Function, assert_close, build
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln import KilnError
from torchkiln.cli.inspect import describe_results
from torchkiln.common.errors import MismatchError
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.verify import tolerance
from torchkiln.verify.samples import replay

WRONG = {torch.ops.aten.erf: torch.tanh}


def branching(test):
    return Function(lambda x: torch.cond(test(x), torch.sin, torch.erf, (x,)))


def looping(x):
    return torch.while_loop(lambda y: y.sum() < -9, lambda y: (y.erf() + 5,), (x,))[0]


@pytest.mark.parametrize("model", [branching(lambda x: x.sum() > 0), Function(looping)])
def test_a_fault_where_the_example_does_not_go(model, monkeypatch):
    monkeypatch.setattr("torchkiln.driver.compile.diagnose", lambda *_: [])
    example = (torch.rand(40) + 1,)
    assert torchkiln.compile(model, example).info["verification"]["status"] == "verified"
    with pytest.raises(MismatchError, match="differs from eager"):
        torchkiln.compile(model, example, decompositions=WRONG)
    assert model(-example[0]).isfinite().all()  # Eager still runs, after its call in f64.


def test_a_side_that_no_input_takes_is_not_called_verified(caplog):
    module = torchkiln.compile(
        branching(lambda x: x.sum() != 123.5), (torch.ones(9),), decompositions=WRONG
    )
    said = describe_results(module.info)
    assert module.info["verification"]["status"] == "unverified"
    assert said.startswith("Unverified: no input that was tried runs the false side of the branch")
    assert "at test_verification.py:" in said
    assert "the module is unverified" in caplog.text


def test_a_fault_at_size_zero_is_a_mismatch(plant):  # noqa: F811
    plant(lambda inputs, results: [results[0] + np.float32(inputs[0].size == 0)])
    with pytest.raises(MismatchError, match="for inputs 0x3"):
        build(lambda x: x.sum(0), torch.ones(5, 3), dynamic=({0: Dim("n")},), verify=True)


def network(outputs=16):
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)).requires_grad_(False)


def batches(count=60, scale=1):
    return [(torch.randn(8, 64) * scale,) for _ in range(count)]


def test_weights_too_small_for_f16_stay_in_f32(caplog):
    model, x = nn.Linear(64, 16, bias=False).requires_grad_(False), torch.randn(8, 64)
    model.weight[3] *= 1e-7
    assert_close(torchkiln.compile(model, (x,), precision="f16")(x)[:, 3], model(x)[:, 3])
    assert "the precision option changed nothing" in caplog.text


@pytest.mark.parametrize("options", [{"precision": "f16"}, {"quantize": "int8-weights"}])
@pytest.mark.parametrize("outputs", [1, 16])
def test_a_useless_build_fails(options, outputs, monkeypatch):
    """The output is a difference that only the lost bits of the weights make."""
    layer, x = nn.Linear(64, 2 * outputs, bias=False).requires_grad_(False), torch.randn(1, 64)
    layer.weight.copy_(torch.ones(64) + torch.rand(2 * outputs, 64) * 4e-4)
    layer.weight[:, 0] = 2
    model = Function(lambda x: model.layer(x).view(1, 2, -1).diff(dim=1))
    model.layer = layer
    monkeypatch.setitem(tolerance._TOLERANCES, "f32", 0.05)  # f32 loses digits here too.
    with pytest.raises(MismatchError, match=r"useless: on the example, the error of 'output' is"):
        torchkiln.compile(model, (x,), **options)


def test_an_output_of_one_number_gets_a_real_measure():
    module = torchkiln.compile(network(1), (torch.randn(1, 64),), quantize="int8")
    assert 1e-4 < module.info["quantization"]["outputs"]["output"]["loss"] < 0.1
    assert "output, on the example: an error of" in (said := describe_results(module.info))
    assert "cosine" not in said


def test_a_calibrated_module_refuses_what_it_would_clip():
    model, x = network(), torch.randn(8, 64)
    module = torchkiln.compile(model, (x,), quantize="int8", calibration=batches())
    for value in (math.nan, math.inf, -9999):
        with pytest.raises(KilnError, match=r"'input' holds a NaN, or values well outside -\d"):
            module(x.index_put((torch.tensor(2), torch.tensor(5)), torch.tensor(float(value))))
    for unlike in (torch.rand(8, 64) * 255, x * 3):
        with pytest.raises(KilnError, match="the range that the module was calibrated for"):
            module(unlike)
    x[0, 0] = 4.5  # A little past the range.
    assert F.cosine_similarity(module(x), model(x)).min() > 0.99


@pytest.mark.parametrize("scheme", ["int8", "int4-weights"])
def test_a_nan_survives_rounding_by_rows(scheme):
    model, x = network(64), torch.randn(8, 64)
    module = build(model, x, quantize=scheme)
    x[2, 5] = math.nan
    assert torch.equal(module(x).isnan(), model(x).isnan())


@pytest.mark.parametrize("place", [0, 59])
def test_one_outlier_in_the_calibration_does_not_spoil_the_rest(place, caplog):
    model, x, data = network(), torch.randn(8, 64), batches()
    data[place][0][3, 7] = 1e4
    module = torchkiln.compile(model, (x,), quantize="int8", calibration=data)
    assert module.info["quantization"]["layers"] == {"int8": 2}
    assert F.cosine_similarity(module(x), model(x)).min() > 0.99
    assert "left out 1 outlying values of 'input'" in caplog.text


@pytest.mark.parametrize(("scale", "cause"), [(1 / 255, "unlike the example"), (255, "useless")])
def test_calibration_data_that_is_unlike_the_example(scale, cause):
    model = nn.Linear(64, 16, bias=False)
    with pytest.raises(MismatchError, match=cause):
        torchkiln.compile(
            model, (torch.randn(8, 64),), quantize="int8", calibration=batches(9, scale)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int4-weights", "task": "generate", "context": 32},
        {"precision": "bf16"},
        {"quantize": "int8", "cpu": "x86-64-v3"},
    ],
)
def test_check_holds_a_lossy_file_closely_to_its_own_results(options, monkeypatch):
    given = (small_model("llama"),) if "task" in options else (network(), (torch.randn(8, 64),))
    module, run = torchkiln.compile(*given, **options), EntryPoint.run
    assert {x.passed for x in replay(module)} == {True}
    monkeypatch.setattr(EntryPoint, "run", lambda *x: ([y * 1.01 for y in run(*x)[0]], {}))
    assert {x.passed for x in replay(module)} == {False}
