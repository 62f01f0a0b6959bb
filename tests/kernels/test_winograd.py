import pytest
import torch
from drawing import Case, drawn
from helpers import slow
from hypothesis import strategies as st
from schedules import check_on, kernels_of
from torch import nn

from torchkiln.lowering.cpu import winograd_forms


def winograd_kernels(module):
    return sorted(name for name in kernels_of(module) if "winograd" in name)


@pytest.mark.parametrize("schedule", ["avx2", "avx512", slow("neon")])
@pytest.mark.parametrize(
    ("inputs", "outputs", "height", "width", "padding", "kernels"),
    [
        (33, 70, 23, 30, 1, ["winograd_6x6", "winograd_input"]),
        (64, 64, 21, 18, 0, ["winograd_4x4", "winograd_input"]),
        (200, 150, 14, 13, 2, ["winograd_4x4", "winograd_input"]),
    ],
)
def test_winograd(schedule, inputs, outputs, height, width, padding, kernels):
    layer = nn.Conv2d(inputs, outputs, 3, padding=padding)
    x, other = torch.randn(2, inputs, height, width), (torch.randn(3, inputs, 5, 9),)
    sizes = {"dynamic": [(0, 2, 3)], "other": other} if padding == 1 else {}
    assert winograd_kernels(check_on(schedule, layer, x, **sizes)) == kernels


@drawn(
    st.sampled_from([(3, 3), (5, 5), (3,), (7,), (1, 7), (5, 3), (2, 2)]),
    st.sampled_from([(33, 21, 1), (16, 70, 1), (64, 128, 2)]),
    st.sampled_from([11, 19, 58]),
    st.integers(0, 3),
    st.booleans(),
    schedules=["avx2", "avx512"],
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
def test_each_form_keeps_its_stated_error(span, limit, monkeypatch):
    monkeypatch.setattr(winograd_forms, "SPANS", [span])
    layer, x = nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False), torch.randn(1, 64, 56, 56)
    module = check_on("avx2", layer, x)
    exact = layer.double()(x.double())
    assert winograd_kernels(module) == [f"winograd_{span - 2}x{span - 2}"]
    assert (module(x) - exact).abs().max() < limit * exact.abs().max()


def test_exact_keeps_a_nan_inside_its_windows():
    x = torch.randn(1, 32, 16, 16)
    x[0, 0, 5, 5] = torch.nan
    module = check_on("avx2", nn.Conv2d(32, 32, 3, padding=1), x, exact=True)
    assert "conv" in kernels_of(module)
