import re

import pytest
import torch
import torch.nn.functional as F
from passes.test_quantized import Layer, dequantize, integers, quantize
from support.arm_reference import run_reference_model
from support.helpers import Function, assert_close, assert_matches, randomized, slow
from support.pt2e import quantized
from torch import nn
from torch.utils import _pytree as pytree

import torchkiln
from benchmarks.gpu_cases import CASES
from torchkiln.common.options import Options
from torchkiln.driver.tosa import compile_tosa
from torchkiln.frontend.sources.source import Source


def to_tosa(model, *args, profile=None):
    """The text, and a module that runs that text."""
    model = model if isinstance(model, nn.Module) else Function(model)
    result = compile_tosa(Source(model, args), Options(target="tosa"), profile)
    text = result.text.decode()
    assert set(re.findall(r"= \"?(\w+)\.\w+", text)) == {"tosa"}
    return text, result.twin


def assert_both_match(text, module, model, *inputs, tolerance=None):
    assert_matches(module, model, *inputs, tolerance=tolerance)
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*inputs))
    assert_close(run_reference_model(text, inputs, len(expected)), expected, tolerance)


@pytest.mark.parametrize("name", ["resnet", slow("bert"), slow("llama")])
def test_models(name):
    model, inputs = CASES[name].make(torch.float32)
    assert_both_match(*to_tosa(model, *inputs), model, *inputs)


def test_the_operator_set():
    def operators(x, image, mean):
        distances = [torch.cdist(x, x + 1, p) for p in (0, 1, 2, 3, torch.inf)]
        norms = (
            F.rms_norm(x, (6,)),
            F.layer_norm(x, (6,)),
            F.group_norm(image, 2),
            F.batch_norm(image, mean, mean.abs()),
        )
        shuffles = F.pixel_shuffle(image, 2), F.pixel_unshuffle(image, 3)
        return (
            distances,
            F.pdist(x),
            x.renorm(2, 0, 1),
            x.softmax(0),
            norms,
            shuffles,
            x[::3, 1::2],
            x.cumsum(1),
        )

    inputs = torch.randn(30, 6), torch.randn(2, 4, 6, 6), torch.randn(4)
    assert_both_match(*to_tosa(operators, *inputs), operators, *inputs)


def test_a_recurrent_layer_is_unrolled():
    model, x = nn.LSTM(3, 4, bidirectional=True).eval(), torch.randn(3, 2, 3)
    assert_both_match(*to_tosa(model, x), model, x)


def test_convolutions_are_channels_last_with_batch_norm_folded():
    layers = [
        nn.Conv2d(3, 8, (3, 2), 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, groups=8),
        nn.AvgPool2d(3, 1, 1),
    ]
    layers += [
        nn.ConvTranspose2d(16, 4, 3, 2),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.Flatten(2),
        nn.Conv1d(4, 2, 5, 3),
    ]
    model, x = randomized(nn.Sequential(*layers)), torch.randn(1, 3, 14, 14)
    text, module = to_tosa(model, x, profile="fp")
    assert re.search(r"tosa.conv2d.*tensor<1x\d+x\d+x3xf32>, tensor<8x3x2x3xf32>", text)
    assert "rsqrt" not in text
    assert_both_match(text, module, model, x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_quantized_block_is_all_integers(dtype):
    conv, linear = (
        Layer(lambda *args: F.conv2d(*args, padding=1), (8, 8, 3, 3)),
        Layer(F.linear, (5, 3)),
    )

    def block(x):
        y = quantize((dequantize(conv(x), 0.1, 3) + dequantize(x, 0.05, 0)).relu(), 0.2, 9, dtype)
        return (
            conv(x),
            y,
            quantize(F.max_pool2d(dequantize(x, 0.2, 9), 2), 0.2, 9, dtype),
            linear(x[..., :3]),
        )

    x = integers((1, 8, 6, 6), dtype)
    text, module = to_tosa(block, x, profile="int")
    assert re.search(r"tosa.conv2d.*xi8>, tensor<8x3x3x8xi8>, tensor<8xi32>", text)
    assert "tosa.rescale" in text
    assert "f32" not in text
    for results in (module(x), run_reference_model(text, [x], 4)):
        for ours, theirs in zip(results, block(x), strict=True):
            assert (ours.to(dtype).int() - theirs.int()).abs().max() <= 1


def test_a_pt2e_model():
    x = torch.randn(1, 3, 12, 12)
    model = quantized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)), (x,))
    text, module = to_tosa(model, x)
    assert "tosa.rescale" in text
    assert_both_match(text, module, model, x, tolerance=0.01)


def test_a_profile_names_what_it_lacks():
    def model(x):
        return x.tanh()

    with pytest.raises(
        torchkiln.KilnError, match=r"int profile:\n.*tosa.tanh ×1 at test_tosa.py:\d+"
    ):
        to_tosa(model, torch.randn(4), profile="int")
    with pytest.raises(torchkiln.KilnError, match=r"fp profile:(.|\n)*tosa.conv2d"):
        to_tosa(Layer(F.linear, (5, 3)), integers((2, 3), torch.int8), profile="fp")
