import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import Function
from support.machines import check_on, kernels_of
from torch import nn


@st.composite
def blocks(draw):
    rank = draw(st.sampled_from([2, 1, 3]))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    kind, inputs = getattr(nn, f"Conv{rank}d"), draw(st.sampled_from([3, 2, 5]))
    channels = draw(st.sampled_from([70, 19, 96]))
    window = tuple(5 - size for size in each(1, 4 if rank > 1 else 3))
    padding = tuple(3 - size for size in each(0, 3))
    model = nn.Sequential(
        kind(inputs, channels, 1),
        draw(st.sampled_from([nn.ReLU6(), nn.SiLU()])),
        kind(channels, channels, window, each(1, 3), padding, each(1, 2), groups=channels),
        nn.ReLU6(),
    )
    return model, (draw(st.integers(1, 2)), inputs, *each(9, 12 if rank == 3 else 150))


@drawn(blocks(), st.booleans(), machines=["avx2", "avx512", "neon"], kernel="pointwise_depthwise")
def test_any_block(case, dynamic):
    model, shape = case
    other = (torch.randn(*shape[:2], *(size + 5 for size in shape[2:])),)
    sizes = ([range(2, len(shape))], other) if dynamic else ()
    return Case(model, (torch.randn(shape),), *sizes)


def pair():
    return nn.Conv2d(8, 48, 1), nn.Conv2d(48, 48, 3, padding=1, groups=48)


def holding(layers, function):
    model = Function(function)
    model.layers = nn.ModuleList(layers)
    return model


def test_blocks_that_differ_only_in_their_first_op_get_kernels_of_their_own():
    first, second = layers = pair()
    model = holding(layers, lambda x, y: (second(first(x).relu()), second(first(y).abs())))
    module = check_on("avx2", model, torch.randn(1, 8, 30, 30), torch.randn(1, 8, 30, 30))
    assert kernels_of(module).count("pointwise_depthwise") == 2


def test_both_epilogues_can_read_whole_tensors():
    first, second = layers = pair()
    model = holding(layers, lambda x, y: second(first(x) * y) + y)
    module = check_on("avx512", model, torch.randn(2, 8, 31, 29), torch.randn(2, 48, 31, 29))
    assert "pointwise_depthwise" in kernels_of(module)


def test_padding_wider_than_a_block_and_an_image_smaller_than_one():
    first, second = pair()
    model = holding(
        (first, second), lambda x: F.conv2d(first(x), second.weight, None, 1, 40, groups=48)
    )
    x, other = torch.randn(1, 8, 20, 20), (torch.randn(1, 8, 2, 3),)
    module = check_on("avx2", model, x, dynamic=[(2, 3)], other=other)
    assert "pointwise_depthwise" in kernels_of(module)


def test_a_result_that_is_needed_again_is_computed_once():
    first, second = layers = pair()
    model = holding(layers, lambda x: second(wide := first(x)) + wide)
    assert "pointwise_depthwise" not in kernels_of(
        check_on("avx2", model, torch.randn(1, 8, 30, 30))
    )
