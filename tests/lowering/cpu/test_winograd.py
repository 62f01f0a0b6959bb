import itertools
import math

import pytest
import torch
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import slow
from support.machines import check_on, kernels_of
from torch import nn

from torchkiln.verify.tolerance import error_of


def winograd_kernels(module):
    return sorted(name for name in kernels_of(module) if "winograd" in name)


@pytest.mark.parametrize("machine", ["avx2", "avx512", slow("neon")])
@pytest.mark.parametrize(
    ("inputs", "outputs", "height", "width", "padding", "kernels"),
    [
        (33, 70, 23, 30, 1, ["winograd_6x6", "winograd_input"]),
        (64, 64, 21, 18, 0, ["winograd_4x4", "winograd_input"]),
        (200, 150, 14, 13, 2, ["winograd_4x4", "winograd_input"]),
    ],
)
def test_winograd(machine, inputs, outputs, height, width, padding, kernels):
    layer = nn.Conv2d(inputs, outputs, 3, padding=padding)
    x, other = torch.randn(2, inputs, height, width), (torch.randn(3, inputs, 5, 9),)
    sizes = {"dynamic": [(0, 2, 3)], "other": other} if padding == 1 else {}
    assert winograd_kernels(check_on(machine, layer, x, **sizes)) == kernels


@drawn(
    st.sampled_from([(3, 3), (5, 5), (3,), (7,), (1, 7), (5, 3), (2, 2)]),
    st.sampled_from([(33, 21, 1), (16, 70, 1), (64, 128, 2)]),
    st.sampled_from([11, 19, 58]),
    st.integers(0, 3),
    st.booleans(),
    machines=["avx2", "avx512"],
    kernel="winograd_input",
)
def test_any_window(window, channels, side, padding, dynamic):
    inputs, outputs, groups = channels
    layer = getattr(nn, f"Conv{len(window)}d")(inputs, outputs, window, 1, padding, 1, groups)
    space = (side, side + 3) if len(window) == 2 else (9 * side,)
    other = (torch.randn(1, inputs, *(size - 2 for size in space)),)
    sizes = ([range(2, 2 + len(space))], other) if dynamic else ()
    return Case(nn.Sequential(layer, nn.SiLU()), (torch.randn(1, inputs, *space),), *sizes)


def test_small_images_take_the_smallest_tile():
    module = check_on("avx512", nn.Conv2d(256, 256, 3, padding=1), torch.randn(1, 256, 8, 8))
    assert "winograd_2x2" in kernels_of(module)


def test_a_large_image_keeps_its_transformed_input_in_the_cache():
    module = check_on("avx2", nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 57, 50))
    assert winograd_kernels(module) == ["winograd_6x6"]


@pytest.mark.parametrize(("span", "limit"), [(4, 1e-6), (6, 4e-6), (8, 2e-5)])
def test_each_form_keeps_its_stated_error(span, limit):
    def with_span(_op, candidates):
        own = (x for x in candidates if x.family == "winograd" and x.schedule.span == span)
        return next(own, candidates[0])

    layer, x = nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False), torch.randn(1, 64, 56, 56)
    module = check_on("avx2", layer, x, picker=with_span)
    exact = layer.double()(x.double())
    assert winograd_kernels(module) == [f"winograd_{span - 2}x{span - 2}"]
    assert (module(x) - exact).abs().max() < limit * exact.abs().max()


OUTLIERS = (math.nan, math.inf, -9999, 1e6, 9.97e36, 90)


@pytest.mark.parametrize("machine", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(64, 64, 3, padding=1), (56, 56)),
        (nn.Conv2d(200, 150, 3, padding=2), (14, 13)),
        (nn.Sequential(nn.LeakyReLU(), nn.Conv2d(33, 40, (5, 3), padding=(0, 1))), (40, 45)),
        (nn.Conv2d(128, 128, 3, padding=1, groups=2), (20, 20)),
        (nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(128, 128, 5)), (600,)),
    ],
    ids=["by tiles", "by panels", "prologue", "grouped", "causal"],
)
def test_an_outlier_stays_inside_its_windows(machine, layer, shape):
    convolution = [*layer.requires_grad_(False).modules()][-1]
    x = torch.randn(1, convolution.in_channels, *shape)
    module = check_on(machine, layer, x)
    assert winograd_kernels(module)
    for value, channels, width in itertools.product(OUTLIERS, (3, slice(None)), (1, 9)):
        corner, spoilt = [int(torch.randint(size, ())) for size in shape], x.clone()
        spoilt[0, channels, *(slice(at, at + width) for at in corner)] = value
        found, expected = module(spoilt), layer(spoilt)
        is_far = expected == layer(x)
        assert error_of(found[is_far].numpy(), expected[is_far].numpy()) < 5e-4
        assert error_of(found[~is_far].numpy(), expected[~is_far].numpy()) < 5e-3


def test_a_window_of_padding_alone_rules_winograd_out():
    module = check_on("avx2", nn.Conv2d(64, 64, 3, padding=3), torch.randn(1, 64, 40, 40))
    assert not winograd_kernels(module)


def test_exact_keeps_a_nan_inside_its_windows():
    x = torch.randn(1, 32, 16, 16)
    x[0, 0, 5, 5] = torch.nan
    module = check_on("avx2", nn.Conv2d(32, 32, 3, padding=1), x, exact=True)
    assert "conv" in kernels_of(module)


def test_a_wider_window_amplifies_as_much_as_its_span_says():
    """With 5 taps, 8 points give only 4 outputs. These outliers are just past its limit."""
    layer, x = nn.Conv1d(128, 128, 5).requires_grad_(False), torch.randn(1, 128, 600)
    module = check_on("avx2", layer, x)
    assert winograd_kernels(module) == ["winograd_1x4"]
    outliers = ((3, 15000), (slice(None), 1500), (slice(None), 1700))
    for at, width, (channels, value) in itertools.product(range(300, 308), (1, 9), outliers):
        spoilt = x.clone()
        spoilt[0, channels, at : at + width] = value
        is_far = (expected := layer(spoilt)) == layer(x)
        assert error_of(module(spoilt)[is_far].numpy(), expected[is_far].numpy()) < 5e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_operands_are_widened_and_an_outlier_stays_in_its_windows(dtype):
    x = torch.randn(1, 33, 23, 30).to(dtype)
    x[0, 5, 9, 9] = math.nan
    assert winograd_kernels(check_on("avx2", nn.Conv2d(33, 70, 3, padding=1).to(dtype), x))
