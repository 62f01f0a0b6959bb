import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import assert_close
from support.machines import check_on, kernels_of
from torch import nn


@st.composite
def convolutions(draw, transposed=False):
    rank = draw(st.sampled_from([2, 1, 3]))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    groups = draw(st.sampled_from([1, 1, 2, 19]))
    inputs, outputs = (
        (1, draw(st.integers(1, 2)))
        if groups == 19
        else (draw(st.sampled_from([5, 1, 18, 33])) for _ in "io")
    )
    window, stride, dilation = each(1, 4), each(1, 3), each(1, 2)
    padding = tuple(
        draw(st.integers(0, size - 1 if transposed else 3)) // (1 + transposed) for size in window
    )
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    settings = {"dilation": dilation, "groups": groups, "bias": draw(st.booleans())}
    layer = kind(groups * inputs, groups * outputs, window, stride, padding, **settings)
    return layer, (draw(st.integers(1, 2)), groups * inputs, *each(7, 12 if rank == 3 else 40))


@drawn(convolutions(), st.booleans(), kernel="conv")
def test_any_convolution(case, dynamic):
    layer, shape = case
    other = (torch.randn(*shape[:2], *(size + 5 for size in shape[2:])),)
    sizes = ([range(2, len(shape))], other) if dynamic else ()
    return Case(nn.Sequential(layer, nn.ReLU()), (torch.randn(shape),), *sizes)


@drawn(convolutions(transposed=True), machines=["avx2", "portable"])
def test_any_transposed_convolution(case):
    return Case(case[0], (torch.randn(case[1]),))


@drawn(
    st.sampled_from([1, 2, 3]),
    st.sampled_from(["max", "avg", "avg without padding"]),
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(0, 1),
    st.booleans(),
    st.sampled_from([3, 16, 37]),
)
def test_any_pool(rank, kind, window, stride, padding, ceil_mode, channels):
    settings = (
        {"dilation": stride % 2 + 1} if kind == "max" else {"count_include_pad": kind == "avg"}
    )
    pool = getattr(F, f"{kind[:3]}_pool{rank}d")
    x = torch.randn(2, channels, *range(9, 9 + rank))
    x.view(-1)[::97] = torch.nan
    return Case(lambda x: pool(x, window, stride, padding, ceil_mode=ceil_mode, **settings), (x,))


@drawn(st.sampled_from([1, 2, 3]), st.integers(1, 3), st.sampled_from([16, 5]), machines=["avx2"])
def test_transposed_windows_that_tile_the_result(rank, side, outputs):
    layer = getattr(nn, f"ConvTranspose{rank}d")(7, outputs, side, side)
    x, other = (torch.randn(2, 7, *range(first, first + rank)) for first in (3, 6))
    return Case(
        nn.Sequential(layer, nn.ReLU()),
        (x,),
        [(0, 2)] if rank == 1 else None,
        (other,) if rank == 1 else None,
    )


@drawn(
    st.sampled_from([1, 2, 3]),
    st.sampled_from([(4, 2, 1), (3, 2, 1), (5, 3, 0), (3, 1, 1), (12, 2, 4)]),
    st.sampled_from([(5, 19, 1), (6, 16, 2), (11, 11, 11)]),
    st.booleans(),
    st.booleans(),
    machines=["avx2"],
    rewrite="transposed-to-phases",
)
def test_any_transposed_convolution_by_phases(rank, geometry, channels, pads_output, dynamic):
    (window, stride, padding), (inputs, outputs, groups) = geometry, channels
    rank = 1 if window > 5 else min(rank, 2) if stride > 2 else rank
    kind, further = getattr(nn, f"ConvTranspose{rank}d"), pads_output * (stride - 1)
    layer = kind(inputs, outputs, window, stride, padding, further, groups)
    x, other = (torch.randn(2, inputs, *range(first, first + rank)) for first in (6, 3))
    x.view(-1)[7] = torch.nan  # It must reach only the outputs that its taps do.
    sizes = ([(0, 2)], (other[:1],)) if dynamic and rank == 1 else ()
    return Case(nn.Sequential(layer, nn.ReLU()), (x,), *sizes)


@drawn(
    st.sampled_from(
        [((3, 3), (12, 12)), ((3,), (200,)), ((2, 5), (1, 30)), ((3, 3, 3), (9, 9, 9))]
    ),
    st.integers(1, 2),
    st.sampled_from([1, 1.5]),
    st.sampled_from([1, 2]),
    st.booleans(),
    machines=["avx2"],
    rewrite="split-windows",
)
def test_any_widely_dilated_convolution(geometry, stride, padding, groups, dynamic):
    window, dilation = geometry
    pads = [int(padding * gap * (taps // 2)) for taps, gap in zip(window, dilation)]
    kind = getattr(nn, f"Conv{len(window)}d")
    layer = kind(260 * groups, 6 * groups, window, stride, pads, dilation, groups)
    space = {1: [310], 2: [17, 40], 3: [5, 11, 4]}[len(window)]
    x, other = (torch.randn(1, layer.in_channels, space[0] + more, *space[1:]) for more in (0, 9))
    return Case(nn.Sequential(layer, nn.ReLU()), (x,), dynamic and [(2,)], dynamic and (other,))


def test_a_tap_in_the_padding_is_dropped_unless_its_weight_is_not_finite():
    layer, x = nn.Conv2d(256, 8, 3, padding=24, dilation=24), torch.randn(1, 256, 20, 20)
    assert kernels_of(check_on("avx2", layer, x)).count("matmul") == 1
    layer.weight.data[0, 0, 0, 0] = torch.inf
    padded = nn.Conv2d(256, 8, 3, dilation=24).requires_grad_(False)
    padded.load_state_dict(layer.state_dict())
    expected = padded(F.pad(x, [24] * 4))
    check_on("avx2", layer, x, compare=lambda ours, _: assert_close(ours, expected))


def test_a_residual_block_is_one_dispatch_for_each_convolution():
    first, second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
    stem = nn.Conv2d(3, 8, 3)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([stem, first, second])

        def forward(self, x):
            x = F.silu(stem(x))
            return F.hardswish(second(first(x).relu()) + x).mean((2, 3))

    assert check_on("avx2", Block(), torch.randn(1, 3, 20, 20)).info["dispatches"] == 4


def test_a_weight_can_be_an_input():
    check_on(
        "avx2",
        lambda x, w: F.conv2d(x, w, padding=1),
        torch.randn(1, 20, 9, 9),
        torch.randn(7, 20, 3, 3),
    )


def test_a_window_too_large_for_scratch_is_split():
    module = check_on("avx2", nn.Conv1d(64, 4, 1000, padding=5), torch.randn(1, 64, 1003))
    assert module.info["rewrites"]["split-windows"] == 1
    assert "conv" in kernels_of(module)


def test_a_wide_depthwise_window():
    check_on("avx2", nn.Conv2d(9, 9, (3, 31), padding=(1, 15), groups=9), torch.randn(1, 9, 5, 50))


@drawn(
    st.sampled_from([(3, 1, 1, 1), (1, 1, 0, 1), (3, 2, 1, 1), (2, 1, 2, 2)]),
    st.sampled_from([4, 1, 5]),
    st.booleans(),
    machines=["avx2"],
    rewrite="fold-depth-taps",
)
def test_any_depth_of_a_3d_window(geometry, frames, dynamic):
    taps, stride, padding, dilation = geometry
    layer = nn.Conv3d(32, 35, (taps, 3, 3), (stride, 1, 1), (padding, 1, 1), (dilation, 1, 1))
    x, other = torch.randn(2, 32, frames, 6, 7), torch.randn(3, 32, frames, 6, 7)
    x.view(-1)[8] = torch.nan  # It must reach only the outputs that its taps do.
    return Case(nn.Sequential(layer, nn.ReLU()), (x,), *([(0,)], (other,)) if dynamic else ())


def test_a_3d_window_in_16_bits_is_folded_too():
    layer, x = nn.Conv3d(32, 35, 3, padding=1).bfloat16(), torch.randn(2, 32, 4, 6, 7).bfloat16()
    assert check_on("avx2", layer, x).info["rewrites"]["fold-depth-taps"] == 1
