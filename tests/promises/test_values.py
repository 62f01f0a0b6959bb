"""Inputs whose results are easy to get wrong, and what verification does to see it."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from support.helpers import Function, assert_matches, build, check
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.cli.inspect import describe_verification
from torchkiln.common.errors import MismatchError
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.verify.samples import replay

both_routes = pytest.mark.parametrize("portable", [False, True])


@both_routes
def test_a_mask_of_the_lowest_float_gives_the_mean_of_the_values(portable):
    def attend(*operands):
        each = [[x.to(dtype) for x in operands] for dtype in (torch.float32, torch.float64)]
        masks = [torch.full((1, 9), torch.finfo(q.dtype).min, dtype=q.dtype) for q, _, _ in each]
        return [
            F.scaled_dot_product_attention(q[:, :, :rows], k, v, mask)
            for (q, k, v), mask in zip(each, masks)
            for rows in (1, 9)
        ]

    q, k, v = torch.randn(3, 1, 2, 9, 8)
    found = check(attend, q, k, v, portable=portable)(q, k, v)[0]
    torch.testing.assert_close(found, v.mean(2, keepdim=True))


def test_resizing_by_factors():
    def resize(x, wide):
        modes = itertools.product((x, wide), ("nearest", "nearest-exact", "bilinear"))
        images = [F.interpolate(y, scale_factor=1.25, mode=mode) for y, mode in modes]
        return *images, F.interpolate(x[0], scale_factor=1.25), F.interpolate(x[None], None, 1.25)

    axes = ({2: Dim.AUTO},) * 2
    module = check(resize, torch.randn(1, 1, 8, 3), torch.randn(1, 1, 8, 200), dynamic=axes)
    rows = torch.arange(3.0).view(1, 1, 3, 1)
    assert_matches(module, resize, rows.repeat(1, 1, 1, 3), rows.repeat(1, 1, 1, 200))
    check(nn.Upsample(scale_factor=(2.05, 3.15)), torch.randn(1, 1, 4, 2))


@both_routes
def test_grid_sample(portable):
    def sample(image, grid):
        options = (
            ("bilinear", "nearest", "bicubic"),
            ("zeros", "border", "reflection"),
            (True, False),
        )
        return [F.grid_sample(image, grid, *x) for x in itertools.product(*options)]

    check(sample, torch.randn(2, 3, 5, 7), torch.randn(2, 4, 9, 2) * 1.5, portable=portable)
    image = torch.tensor([[[[math.inf, 1], [2, 3]]]])
    grid = torch.tensor([[[[5, 5], [0.5, 0.5]]]])
    module = build(
        lambda *x: F.grid_sample(*x, align_corners=False), image, grid, portable=portable
    )
    assert module(image, grid).flatten().tolist() == [0, 3]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_smooth_resize_of_bytes_is_refused_by_name(mode):
    image = torch.zeros(1, 1, 16, 16, dtype=torch.uint8)
    with pytest.raises(
        torchkiln.KilnError, match=rf"upsample_{mode}.* at test_values.py:\d+.*floats"
    ):
        build(lambda x: F.interpolate(x, (7, 9), mode=mode), image)


@both_routes
def test_constants_keep_their_meaning(portable):
    def function(x, small, negative):
        y, bytes = x * 2, small + 1
        y[:], bytes[:] = 1, 200
        copied = negative.index_copy(0, torch.arange(1), negative[:1] * 2)
        moved = negative.index_copy(0, torch.arange(1) + 2, negative[:1] * 2)
        signs = 1 / (negative * 0 + 0), 1 / (negative * 0 - 0), 1 / (negative * 0 - -0.0)
        return y.float(), bytes.to(torch.int8).float(), bytes.float(), copied, moved, *signs

    inputs = torch.randn(4).bfloat16(), torch.ones(4, dtype=torch.uint8), -torch.rand(4, 12) - 1
    check(function, *inputs, portable=portable)


def test_a_slice_that_starts_before_its_tensor():
    def function(x):
        y = x * 1
        y[-7::2] = 0
        return x[-5:], x[:, -9:2], x[-5::3], y

    check(function, torch.randn(4, 3))


def test_two_linears_of_one_input_in_double():
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    model = Function(lambda x: [layer(x).double() for layer in layers])
    model.layers = layers
    check(model, torch.randn(3, 8), tolerance=1e-5)


def test_a_stored_limit_is_finite_and_can_fail():
    x = torch.zeros(1 << 20)
    x[[0, 1 << 10, 1 << 19]] = torch.tensor([1e8, 1, -1e8])
    module = torchkiln.compile(Function(lambda x: x.sum() > 0.5), (x,))
    assert math.isfinite(module.info["verification"]["error"])
    (outcome,) = replay(module)
    assert outcome.passed
    assert math.isfinite(outcome.tolerance)
    archive = module._engine.archive
    (expected,) = archive.metadata.samples[0].expected
    archive.metadata.samples[0].expected = [archive.store("output", ~archive.fetch(expected))]
    assert not any(outcome.passed for outcome in replay(module))


@pytest.fixture
def plant(monkeypatch):
    """Makes every module wrong in the way that a function of its inputs and results says."""
    original = EntryPoint.run

    def install(spoil):
        def run(self, values):
            results, symbols = original(self, values)
            return spoil(values, results), symbols

        monkeypatch.setattr(EntryPoint, "run", run)
        monkeypatch.setattr("torchkiln.driver.compile.diagnose", lambda *_: [])
        monkeypatch.setattr("torchkiln.verify.calls._SHARE_OF_A_COMPILE", 1e3)

    return install


FAULTS = {
    "hidden by zeros": lambda x, y: y * 1.01,
    "at one size alone": lambda x, y: y + (x.shape == (6, 1)),
    "at odd sizes": lambda x, y: y + (x.shape == (5, 4)),
    "past a tile": lambda x, y: y + (x.shape[1] == 17),
    "in the dtype": lambda x, y: y.astype(np.float64),
}


@pytest.mark.parametrize("name", FAULTS)
def test_verification_finds_a_planted_fault(plant, name):
    plant(lambda inputs, results: [FAULTS[name](inputs[0], results[0])])
    with pytest.raises(MismatchError, match="differs from eager"):
        build(torch.sin, torch.zeros(6, 4), dynamic=({0: Dim("a"), 1: Dim("b")},), verify=True)


def test_each_output_has_the_limit_of_its_own_path(plant):
    def function(x, narrow):
        quantized = torch.ops.quantized_decomposed.quantize_per_tensor(
            x, 0.1, 0, -128, 127, torch.int8
        )
        return x.sin() + narrow.float(), x.bfloat16().float(), quantized

    inputs = torch.randn(50), torch.randn(50).bfloat16()
    module = build(function, *inputs, verify=True, samples=True)
    assert [outcome.tolerance for outcome in replay(module)] == [5e-4, 6e-2, 0.2]
    plant(lambda _, results: [results[0] * 1.01, *results[1:]])
    with pytest.raises(MismatchError, match=r"limit is 0\.0005"):
        build(function, *inputs, verify=True)


def test_a_file_that_never_ran_does_not_claim_to_have():
    outcome = {"status": "unverified", "reason": "no driver", "stand_in_error": 1e-7}
    text = describe_verification(outcome)
    assert "has not been run" in text
    assert "was verified" not in text


def test_a_bad_index_fails_the_call_even_if_its_result_is_unused():
    def function(x, dropped, overwritten, measured):
        x[dropped - 1]
        x.index_add(0, overwritten, x[:1]).copy_(x)
        return x + torch.zeros_like(x.index_select(0, measured))

    x, good, bad = torch.randn(4, 3), torch.tensor([1]), torch.tensor([9])
    module = check(function, x, good, good, good)
    for position in range(3):
        with pytest.raises(torchkiln.KilnError, match=r"test_values.py:\d+ is out of range"):
            module(x, *(bad if i == position else good for i in range(3)))


def test_unused_indexing_never_gets_a_model_refused():
    def function(x):
        x[x.mode(0).indices]
        torch.fft.fft(x)[x.argmax(0)]
        return x * 2

    check(function, torch.randn(4, 3))
