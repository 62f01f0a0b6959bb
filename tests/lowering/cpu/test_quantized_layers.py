"""The kernels behind `quantize`, with each 8-bit instruction that this machine has."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from passes.test_quantized import Layer, check_layer, integers
from support.drawn_cases import Case
from support.machines import MACHINES, kernels_of
from support.quantization import Gated, Quantizable, gated_cases, image_cases

from torchkiln.common.cpus import LEVELS, host_features
from torchkiln.common.errors import MismatchError
from torchkiln.lowering.cpu.gemm.micro import integers as micro
from torchkiln.lowering.cpu.gemm.micro.dot_products import DotProduct
from torchkiln.passes.quantize.quantizers import to_int4, to_int8

ROUTES = {name: MACHINES[name] for name in ("host", "avx2", "neon", "portable")}
if "AVX512VNNI" in host_features():  # It has AVX-VNNI's instruction too, in another encoding.
    ROUTES["avx-vnni"] = {"machine": LEVELS["x86-64-v3-vnni"].machine}


@pytest.mark.drawn
@pytest.mark.parametrize(
    ("cases", "scheme", "kernel"),
    [
        (gated_cases, "int8", "matmul_int8"),
        (gated_cases, "int4-weights", "matmul_int4"),
        (image_cases, "int8", "conv_int8"),
    ],
)
def test_each_route(cases, scheme, kernel):
    model = Quantizable(cases(), scheme, is_calibrated=cases is image_cases)
    for name, options in ROUTES.items():
        assert kernel in kernels_of(model.check(**options)) or name == "portable"


sides = st.sampled_from([64, 96, 224, 1056])
shapes = st.tuples(st.sampled_from([1, 2, 7, 17, 140]), sides, sides, st.integers(64, 200))


@pytest.mark.drawn
@given(st.lists(shapes, min_size=4, max_size=4), st.sampled_from(["int4-weights", "int8"]))
def test_any_sizes(drawn, scheme):
    cases = [Case(Gated(*sizes), (torch.randn(rows, sizes[0]),)) for rows, *sizes in drawn]
    Quantizable(cases, scheme).check()


@pytest.mark.parametrize("weight", [64, 65, -128])
def test_no_sum_saturates(weight):
    layer = Layer(F.linear, (16, 64))
    layer.weight[:], layer.weight[:, ::2] = weight, max(weight, -64)
    layer.scales[:], layer.bias[:] = 0.001, 0
    x = integers((5, 64), torch.uint8)
    x[0] = 255 if weight > 0 else 0
    check_layer("avx2", layer, x)


def test_the_tail_of_a_gelu_is_not_taken_for_a_fault():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU())
    model[0].bias.data[4:] = -5.5
    Quantizable([Case(model, (torch.randn(1, 64),))], "int8").check()


def test_a_wrong_kernel_is_caught(monkeypatch):
    def off_by_one(self, rows):
        return replace(original(self, rows), step=lambda *x: self._step(*x) + 1)

    original = DotProduct.tile
    monkeypatch.setattr(DotProduct, "tile", off_by_one)
    with pytest.raises(MismatchError, match=r"quantized matmul at quantization\.py:\d+ differs"):
        Quantizable(gated_cases()[:1], "int8").check()


weights = arrays(np.float32, (3, 9 * 32), elements=st.floats(-(2.0**40), 2.0**40, width=32))


@given(weights, st.sampled_from([1, 9]))
@settings(max_examples=100)
def test_int8_weights_are_near_and_safe(rows, taps):
    rounded, scales = to_int8(rows, taps, has_safe_pairs=True)
    assert not micro._may_saturate(rounded.reshape(3, taps, -1).transpose(1, 2, 0))
    errors = np.abs(rounded * scales[:, None].astype(float) - rows)
    assert (errors <= scales[:, None] * (0.501 if taps == 1 else 1)).all()


@given(weights)
@settings(max_examples=100)
def test_a_searched_scale_is_no_worse_than_the_usual_one(rows):
    int4, scales = to_int4(rows)
    pairs, blocks = int4.reshape(3, 9, 16), rows.reshape(3, 9, 32).astype(float)
    ours = (np.concatenate([pairs & 15, pairs >> 4], -1) - 8.0) * scales.astype(float)[..., None]
    step = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 7, 1e-30)
    errors = [((x - blocks) ** 2).sum(-1) for x in (ours, np.rint(blocks / step) * step)]
    # The scale itself is rounded to bf16.
    assert (errors[0] <= errors[1] + (blocks**2).sum(-1) * 2.0**-15 + 1e-36).all()
