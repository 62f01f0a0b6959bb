import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
import transformers
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import Function, assert_close, build, check
from support.machines import check_on, each_machine, kernels_of
from support.pt2e import quantized
from torch import nn

import torchkiln
from torchkiln.dialect import Matmul
from torchkiln.verify.samples import replay

ops = torch.ops.quantized_decomposed
RANGES = {torch.int8: (-128, 127), torch.uint8: (0, 255), torch.int32: (-(2**31), 2**31 - 1)}
ZEROS = {torch.int8: 7, torch.uint8: 120}
INPUT_SCALE, LARGEST_WEIGHT_SCALE = 0.02, 0.015


def quantize(x, scale, zero, dtype):
    return ops.quantize_per_tensor(x, scale, zero, *RANGES[dtype], dtype)


def dequantize(x, scale, zero):
    return ops.dequantize_per_tensor(x, scale, zero, *RANGES[x.dtype], x.dtype)


def integers(shape, dtype):
    low, high = RANGES[dtype]
    return torch.randint(low, high + 1, shape, dtype=dtype)


class Layer(nn.Module):
    """From 8-bit input to 8-bit output, through `apply(x, weight, bias)`."""

    def __init__(self, apply, shape, dtype=torch.int8, per_channel=True, symmetric=True, bias=None):
        super().__init__()
        self.apply_, self.per_channel = apply, per_channel
        self.output_scale = INPUT_SCALE * torch.Size(shape[1:]).numel() ** 0.5
        self.weight = nn.Buffer(integers(shape, dtype))
        self.scales = nn.Buffer(LARGEST_WEIGHT_SCALE - torch.rand(shape[0]) * 0.01)
        middle = sum(RANGES[dtype]) // 2 + 1
        self.zeros = nn.Buffer(
            torch.full(shape[:1], middle) + (0 if symmetric else torch.randint(-9, 9, shape[:1]))
        )
        self.zero = int(self.zeros[0])
        self.bias = nn.Buffer(torch.randn(shape[0]) if bias is None else bias)

    def operands(self, x):
        limits = (*RANGES[self.weight.dtype], self.weight.dtype)
        if self.per_channel:
            weight = ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *limits)
        else:
            weight = dequantize(self.weight, 0.01, self.zero)
        bias = self.bias if self.bias.is_floating_point() else dequantize(self.bias, 3e-5, 0)
        return dequantize(x, INPUT_SCALE, ZEROS[x.dtype]), weight, bias

    def forward(self, x):
        y = self.apply_(*self.operands(x)).relu()
        return quantize(y, self.output_scale, ZEROS[x.dtype] - 100, x.dtype)

    def unrounded(self, x):
        """The output in steps, computed in f64."""
        y = self.apply_(*(operand.double() for operand in self.operands(x))).relu()
        return (y / self.output_scale + ZEROS[x.dtype] - 100).clamp(*RANGES[x.dtype])


def assert_within_a_step(ours, theirs):
    gaps = (ours.int() - theirs.int()).abs()
    assert gaps.max() <= 1
    assert gaps.float().mean() < 0.02


eight_bit = st.sampled_from([torch.uint8, torch.int8])


def nearest_steps(layer, x):
    """Each output is the nearest step, unless the bias's rounding carries it over a tie."""
    bias_rounding = 0.5 * INPUT_SCALE * LARGEST_WEIGHT_SCALE / layer.output_scale

    def compare(ours, theirs):
        assert (ours.int() - theirs.int()).abs().max() <= 1
        assert (ours - layer.unrounded(x)).abs().max() <= 0.5 + bias_rounding + 1e-4

    return compare


def check_layer(machine, layer, x):
    module = check_on(machine, layer, x, compare=nearest_steps(layer, x))
    assert module.info["rewrites"]["integer-layers"] == 1
    return module


@drawn(
    eight_bit,
    eight_bit,
    st.booleans(),
    st.booleans(),
    st.sampled_from([(37, 70), (1, 3), (300, 16)]),
    machines=["avx2", "neon", "host", "portable"],
    kernel="matmul_int8",
    rewrite="integer-layers",
)
def test_any_linear(input_type, weight_type, per_channel, symmetric, sizes):
    layer = Layer(F.linear, sizes[::-1], weight_type, per_channel, symmetric)
    x = integers((2, 9, sizes[0]), input_type)
    return Case(layer, (x,), compare=nearest_steps(layer, x))


@pytest.mark.parametrize("machine", ["host", "portable"])
def test_a_linear_of_depth_one_rounds_every_input_to_the_nearest_step(machine):
    layer = Layer(F.linear, (64, 1), torch.uint8, symmetric=False)
    check_layer(machine, layer, torch.arange(-128, 128, dtype=torch.int8)[:, None])


@drawn(
    eight_bit,
    st.booleans(),
    st.sampled_from([(1, 3, 20), (2, 33, 5), (21, 1, 1)]),
    st.integers(1, 2),
    machines=["avx2", "host", "portable"],
    rewrite="integer-layers",
)
def test_any_convolution_pads_with_the_zero_point(dtype, symmetric, channels, stride):
    groups, inputs, outputs = channels

    def convolve(x, weight, bias):
        return F.conv2d(x, weight, bias, stride, 2, groups=groups)

    layer = Layer(convolve, (groups * outputs, inputs, 3, 2), symmetric=symmetric)
    x = integers((2, groups * inputs, 9, 11), dtype)
    return Case(layer, (x,), compare=nearest_steps(layer, x))


@pytest.mark.parametrize(("machine", "channels"), [("host", 3), ("avx2", 3), ("neon", 1)])
def test_lines_of_pixels_with_few_channels(machine, channels):
    layer = Layer(lambda *args: F.conv2d(*args, 2, 3), (20, channels, 7, 7))
    check_layer(machine, layer, integers((2, channels, 9, 150), torch.int8))


@pytest.mark.parametrize("machine", ["avx2", "host"])
def test_no_intermediate_sum_saturates(machine):
    weight = torch.full((16, 512), -128, dtype=torch.int8)
    x = torch.full((3, 512), 255, dtype=torch.uint8)
    check_on(
        machine,
        lambda x: F.linear(dequantize(x, 1.0, 0), dequantize(weight, 1.0, 0)),
        x,
        tolerance=1e-7,
    )


def test_a_bias_at_another_scale():
    bias = torch.randint(-99999, 99999, (8,), dtype=torch.int32)
    check_layer("host", Layer(F.conv1d, (8, 4, 3), bias=bias), integers((1, 4, 50), torch.int8))


def test_a_shared_bias_and_one_that_overflows_int32():
    weight, bias = integers((8, 16), torch.int8), torch.randn(8) * 100

    def layers(x):
        return [
            F.linear(dequantize(x, scale, 3), dequantize(weight, scale, 0), bias)
            for scale in (0.03, 0.01, 1e-5)
        ]

    assert check(layers, integers((4, 16), torch.int8)).info["rewrites"]["integer-layers"] == 3


def test_tensors_stay_in_8_bits(tmp_path):
    layer = Layer(lambda *args: F.conv2d(*args, padding=1), (8, 8, 3, 3))

    def block(x):
        y = quantize(
            (dequantize(layer(x), 0.1, 3) + dequantize(x, 0.05, 0)).relu(), 0.2, -128, torch.int8
        )
        y = quantize(F.max_pool2d(dequantize(y, 0.2, -128), 2), 0.2, -128, torch.int8)
        return quantize(F.pixel_shuffle(dequantize(y, 0.2, -128), 2), 0.2, -128, torch.int8)

    x = integers((1, 8, 12, 12), torch.int8)
    assert_within_a_step(build(block, x, dump_ir=tmp_path)(x), block(x))
    assert ",f32>" not in (tmp_path / "4-fuse.mlir").read_text().replace("[8],f32>", "")


@pytest.mark.parametrize("portable", [False, True])
def test_a_dynamically_quantized_linear_from_a_pt2(portable, tmp_path):
    x = torch.randn(5, 40)
    model = quantized(nn.Sequential(nn.Linear(40, 24)), (x,), dynamic=True)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    module = torchkiln.compile(torch.export.load(tmp_path / "m.pt2"), portable=portable)
    assert module.info["rewrites"]["integer-layers"] == 1
    assert_close(module(x * 3 + 1), model(x * 3 + 1).detach())


def test_only_a_quantized_models_samples_let_integers_differ():
    def replay_one_step_off(module):
        archive = module._engine.archive
        archive.data[archive.metadata.samples[0].expected[0].offset] ^= 1
        return [outcome.passed for outcome in replay(module)]

    x = torch.full((1, 4), 50, dtype=torch.int8)
    assert replay_one_step_off(torchkiln.compile(Layer(F.linear, (8, 4)), (x,))) == [True]
    plain = torchkiln.compile(Function(lambda x: x + 1), (x,), quantize="int8-weights")
    assert replay_one_step_off(plain) == [False]


@pytest.mark.parametrize("level", ["armv8.2-a-dotprod", "armv8.6-a-i8mm", "x86-64-v3-vnni"])
def test_other_machines_dot_products_compile(level):
    layer = Layer(F.linear, (32, 32))
    assert "matmul_int8" in kernels_of(build(layer, integers((8, 32), torch.uint8), cpu=level))


@each_machine
def test_int8_weights(machine):
    model, x = nn.Sequential(nn.Linear(300, 300), nn.ReLU()), torch.randn(1, 300)
    module = check_on(machine, model, x, tolerance=0.02, quantize="int8-weights")
    assert module._engine.archive.image.size < 0.35 * 4 * 300 * 300


def test_int8_weights_report_their_error_and_do_not_hide_a_fault(monkeypatch):
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[0.0, 1.0]])
    model.weight.data = torch.tensor([[1000.0, 1.0]])
    module = torchkiln.compile(model, (x,), quantize="int8-weights")
    assert module.info["verification"]["error"] == pytest.approx(0.5)
    assert module(x).item() == 0

    original = Matmul.read
    monkeypatch.setattr(
        Matmul, "read", lambda op: original(op).but(epilogue=original(op).epilogue * 1.01)
    )
    with pytest.raises(torchkiln.KilnError, match=r"the limit is 0\.0005"):
        torchkiln.compile(model, (x,), quantize="int8-weights")


@pytest.mark.slow
def test_a_quantized_resnet50_gives_quantized_eagers_class():
    inner = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model = Function(lambda x: inner(x).logits)
    model.inner = inner
    images = [
        (F.interpolate(torch.randn(1, 3, side, side), 224, mode="bicubic"),)
        for side in (3, 7, 28, 224)
    ]
    model = quantized(model, images[0], calibration=images)
    module = torchkiln.compile(model, images[0])
    assert module.info["rewrites"]["integer-layers"] == 54
    assert [module(*x).argmax() for x in images] == [model(*x).argmax() for x in images]
