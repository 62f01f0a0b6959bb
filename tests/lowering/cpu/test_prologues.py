"""Elementwise work that the next layer does as it loads its input."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import Function, randomized
from support.machines import check_on, kernels_of
from torch import nn

BEFORE = {
    "batch_norm": lambda channels: nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU()),
    "group_norm": lambda channels: nn.Sequential(nn.GroupNorm(channels // 3, channels), nn.SiLU()),
    "excite": lambda _: Function(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "upsample": lambda _: nn.Upsample(scale_factor=2),
    "shift": lambda _: Function(lambda x: F.pad(x, (1, 0, 0, 2), value=3.0) + 1),
}
LAYERS = {
    "matmul": lambda channels: nn.Conv2d(channels, 20, 1),
    "conv": lambda channels: nn.Conv2d(channels, 20, 3, 2, 1),
    "winograd_6x6": lambda channels: nn.Conv2d(channels, 32, 3, 1, 1),
}


def channels_last(before, layer, channels):
    to_first, to_last = (
        Function(lambda x, o=o: x.permute(o)) for o in ((0, 3, 1, 2), (0, 2, 3, 1))
    )
    return randomized(
        nn.Sequential(to_first, BEFORE[before](channels), LAYERS[layer](channels), to_last)
    )


@drawn(
    st.sampled_from(list(BEFORE)),
    st.sampled_from(list(LAYERS)),
    st.sampled_from([48, 21]),
    st.sampled_from([(47, 61), (9, 150)]),
    st.booleans(),
    machines=["avx2"],
)
def test_any_prologue(before, layer, channels, space, dynamic):
    sizes = ([(0, 1, 2)], (torch.randn(3, 7, 5, channels),)) if dynamic else ()
    return Case(channels_last(before, layer, channels), (torch.randn(2, *space, channels),), *sizes)


@pytest.mark.parametrize(
    ("before", "layer", "others"),
    [
        ("batch_norm", "matmul", []),
        ("excite", "matmul", ["mean", "mean"]),
        ("batch_norm", "conv", []),
        ("upsample", "winograd_6x6", []),
        ("group_norm", "winograd_6x6", ["group_norm"] * 3),
    ],
)
def test_no_kernel_stores_it(before, layer, others):
    module = check_on("avx512", channels_last(before, layer, 48), torch.randn(2, 96, 96, 48))
    assert sorted(kernels_of(module)) == sorted([layer, *others])


def test_one_with_a_second_reader_is_stored():
    weight = torch.randn(48, 20)
    module = check_on("avx2", lambda x: ((y := x.relu()) @ weight, y), torch.randn(999, 48))
    assert sorted(kernels_of(module)) == ["elementwise", "matmul"]


def test_it_reads_its_input_before_a_scatter_overwrites_that():
    def model(x, rows, weight):
        x = x.cos()
        before = x.view(999, 48).relu()
        x = x.index_put((rows,), torch.full((2, 24), 7.0))
        return before @ weight, x

    check_on("avx2", model, torch.randn(1998, 24), torch.tensor([5, 900]), torch.randn(48, 20))
