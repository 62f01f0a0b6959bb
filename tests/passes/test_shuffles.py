import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.drawn_cases import DRAWS
from support.helpers import assert_matches, build, check
from torch import nn
from torch.export import Dim

import torchkiln

both_lowerings = pytest.mark.parametrize("portable", [False, True])


def test_unshuffle_order():
    x = torch.arange(1.0, 9.0).view(1, 2, 2, 2)
    assert torch.equal(build(nn.PixelUnshuffle(2), x)(x).flatten(), x.flatten())


@both_lowerings
@pytest.mark.drawn
@settings(max_examples=DRAWS)
@given(
    st.sampled_from([2, 3, 5]),
    st.sampled_from([(2,), (), (2, 3)]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_one_dispatch_at_any_size(portable, factor, leading, dtype):
    def shuffles(x, y):
        return F.pixel_shuffle(x, factor), F.pixel_unshuffle(y, factor)

    def inputs(leading, height, width):
        small, large = (2 * factor**2, height, width), (2, height * factor, width * factor)
        return torch.randn(*leading, *small).to(dtype), torch.randn(*leading, *large).to(dtype)

    axes = dict.fromkeys([len(leading) + 1, len(leading) + 2, *range(len(leading))], Dim.DYNAMIC)
    module = check(shuffles, *inputs(leading, 4, 7), dynamic=(axes, axes), portable=portable)
    assert module.info["dispatches"] == 2
    assert_matches(module, shuffles, *inputs(leading, 1, 37))
    assert_matches(module, shuffles, *inputs(leading, 18, 1))
    if leading:
        assert module(*inputs((0, *leading[1:]), 2, 2))[0].shape == (
            0,
            *leading[1:],
            2,
            2 * factor,
            2 * factor,
        )


def test_an_empty_static_batch():
    check(nn.PixelShuffle(2), torch.randn(0, 4, 3, 3))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_convolution_stores_through_the_shuffle(channels):
    model = nn.Sequential(nn.Conv2d(1, 9 * channels, 3, padding=1), nn.PixelShuffle(3))
    module = check(model, torch.randn(1, 1, 10, 11), dynamic=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    assert module.info["dispatches"] == 1
    assert_matches(module, model, torch.randn(1, 1, 23, 5))


@both_lowerings
def test_resize_cuts_or_pads_with_zeros(portable):
    x = torch.arange(1.0, 10.0).view(3, 3)
    module = build(
        lambda x: x.clone().resize_(4, 4), x, dynamic=({0: Dim("rows")},), portable=portable
    )
    assert module(x).flatten().tolist() == [*range(1, 10), *[0] * 7]
    assert module(torch.ones(0, 3)).count_nonzero() == 0
    assert torch.equal(module(torch.ones(9, 3)), torch.ones(4, 4))


def test_resize_to_a_run_time_size_changes_the_tensor_itself():
    def grow(x):
        y = x + 1
        y.resize_(x.size(0) + 2)
        return y * 2

    assert build(grow, torch.ones(3), dynamic=({0: Dim("n")},))(torch.ones(2)).tolist() == [
        4,
        4,
        0,
        0,
    ]


@both_lowerings
def test_reshape_needs_a_size_that_divides(portable):
    module = check(
        lambda x: x.reshape(100, -1) * 2,
        torch.randn(300),
        dynamic=({0: Dim.AUTO},),
        portable=portable,
    )
    assert module(torch.randn(2100)).shape == (100, 21)
    with pytest.raises(torchkiln.KilnError, match=r"2099"):
        module(torch.randn(2099))


def test_an_empty_image_is_unshuffled_to_the_documented_shape():
    """The last line fails once PyTorch's CPU kernel agrees, and its substitute can go."""
    layer, empty, shapes = nn.PixelUnshuffle(2), torch.randn(1, 3, 0, 6), ({2: 2 * Dim("half")},)
    module = check(layer, torch.randn(1, 3, 8, 6), dynamic=shapes, verify=True)
    assert module(empty).shape == (1, 12, 0, 3)
    assert layer(empty).shape == empty.shape
