"""Winograd's method in integers gives exactly the sums of direct convolution."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from passes.test_quantized import RANGES, Layer, check_layer, eight_bit, integers, nearest_steps
from support.drawn_cases import Case, check_every_schedule, drawn
from support.machines import MACHINES, kernels_of


def convolution(dtype, inputs, outputs, padding, sides, other=None):
    layer = Layer(partial(F.conv2d, padding=padding), (outputs, inputs, 3, 3))
    x, y = (integers((2, inputs, *size), dtype) for size in (sides, other or sides))

    def compare(ours, theirs):
        nearest_steps(layer, x if ours.shape == layer(x).shape else y)(ours, theirs)

    is_dynamic = other not in (None, sides)
    return Case(layer, (x,), [(2, 3)] * is_dynamic, (y,) if is_dynamic else None, compare)


sides = st.tuples(st.integers(5, 23), st.integers(5, 23))
test_any_convolution = drawn(
    eight_bit,
    st.sampled_from([17, 32, 70]),
    st.sampled_from([19, 32]),
    st.tuples(st.integers(0, 3), st.integers(0, 1)),
    sides,
    st.none() | sides,
    machines=["avx2", "neon"],
    kernel="winograd_int8_4x4",
)(convolution)


@pytest.mark.drawn
def test_every_listed_schedule():
    make = partial(convolution, torch.uint8, 19, 21, 1, (13, 18))
    check_every_schedule("winograd_int8", make, **MACHINES["avx2"])


# With 128 channels, these sums pass 2²⁵, which is more than the larger tile can hold.
@pytest.mark.parametrize(("channels", "kernel"), [(112, "4x4"), (128, "2x2")])
def test_the_largest_values_do_not_overflow(channels, kernel):
    layer = Layer(partial(F.conv2d, padding=1), (16, channels, 3, 3))
    signs = torch.tensor([1, -1, 1])
    layer.weight[:8], layer.weight[8:] = 127, 127 * signs * signs[:, None]
    layer.output_scale *= 50
    x = integers((2, channels, 16, 16), torch.uint8)
    x[0], x[1] = RANGES[x.dtype][1], x[1, :1] // 128 * 255
    assert f"winograd_int8_{kernel}" in kernels_of(check_layer("avx2", layer, x))
