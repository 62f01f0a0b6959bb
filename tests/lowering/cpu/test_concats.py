"""Layers that store straight into the slices of a concatenation."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import randomized
from support.machines import check_on, kernels_of
from torch import nn


class Joined(nn.Module):
    def __init__(self, style, channels, width, windows):
        super().__init__()
        self.style, self.stem = style, nn.Conv2d(3, channels, 1)
        grows = style in ("dense", "nested")
        self.layers = nn.ModuleList(
            nn.Conv2d(
                channels + grows * i * width,
                width if style != "rows" else channels,
                side,
                padding=side // 2,
            )
            for i, side in enumerate(windows)
        )

    def forward(self, image):
        x = self.stem(image)
        pieces = [x]
        for layer in self.layers:
            source = torch.cat(pieces, 1) if self.style in ("dense", "nested") else x
            pieces = [*([source] if self.style == "nested" else pieces), layer(source).relu()]
        if self.style == "reversed":
            return torch.cat([*pieces[::-1], image[:, :1]], 1), pieces[1] * 2, pieces[-1]
        if self.style == "twice":
            return torch.cat(pieces, 1), torch.cat(pieces[::-1], 1), torch.cat([x, x], 1)
        return torch.cat(pieces, 2 if self.style == "rows" else 1)


@drawn(
    st.sampled_from(["dense", "nested", "branches", "reversed", "twice", "rows"]),
    st.sampled_from([16, 5]),
    st.sampled_from([8, 19]),
    st.lists(st.sampled_from([1, 3]), min_size=1, max_size=3),
    st.booleans(),
    machines=["avx2"],
)
def test_any_concatenation_of_layers(style, channels, width, windows, dynamic):
    sizes = ([(0, 2, 3)], (torch.randn(3, 3, 4, 11),)) if dynamic else ()
    return Case(Joined(style, channels, width, windows), (torch.randn(2, 3, 9, 7),), *sizes)


class Shuffled(nn.Module):
    def __init__(self, half, groups):
        super().__init__()
        self.groups, self.stem = groups, nn.Conv2d(3, 2 * half, 1)
        self.layers = nn.ModuleList(nn.Conv2d(half, half, 1) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            kept, changed = x.chunk(2, 1)
            x = F.channel_shuffle(torch.cat([kept, layer(changed).relu()], 1), self.groups)
        return x


@drawn(
    st.sampled_from([6, 18, 48]), st.sampled_from([2, 3, 4]), st.integers(1, 9), machines=["avx2"]
)
def test_any_channel_shuffle(half, groups, side):
    return Case(Shuffled(half, groups), (torch.randn(2, 3, side, 5),))


def test_a_dense_block_copies_nothing():
    model = randomized(Joined("dense", 16, 8, [1, 3, 1, 1, 1]))
    module = check_on("avx512", model, torch.randn(1, 3, 9, 7))
    assert module.info["dispatches"] == 7
    assert {"concat", "copy"}.isdisjoint(kernels_of(module))


def test_an_upsampling_layer_stores_into_its_slice():
    up, skip = nn.ConvTranspose2d(8, 16, 2, 2), nn.Conv2d(4, 16, 3, padding=1)

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([up, skip])

        def forward(self, x, y):
            y = skip(y.permute(0, 3, 1, 2))
            return torch.cat([up(x.permute(0, 3, 1, 2)), y], 1).permute(0, 2, 3, 1)

    module = check_on("avx2", Step(), torch.randn(1, 5, 6, 8), torch.randn(1, 10, 12, 4))
    assert sorted(kernels_of(module)) == ["conv", "matmul"]


def test_a_scatter_into_it_leaves_its_pieces_as_they_were():
    def model(x, weight, rows):
        pieces = [x @ weight, x.cos() @ weight]
        return torch.cat(pieces).index_put((rows,), x[:2]), pieces[0].view(-1) + 1

    check_on("avx2", model, torch.randn(6, 8), torch.randn(8, 8), torch.tensor([1, 7]))


def test_a_long_chain_of_them_is_still_right():
    def model(x, weight):
        row = joined = x
        for _ in range(140):
            joined = torch.cat([joined, row := (row @ weight)])
        return joined

    check_on("avx2", model, torch.randn(1, 8), torch.linalg.qr(torch.randn(8, 8)).Q.contiguous())


def test_a_piece_whose_view_comes_after_the_next_layer():
    def model(x, weight):
        first = (product := x @ weight).sin()
        second = x.cos() @ weight
        return torch.cat([first.view(3, 16), second.view(3, 16)][::-1], 1), product

    def swapped(x, weight):
        first = (product := x @ weight).sin()
        second = (x.cos() @ weight).view(3, 16)
        return torch.cat([first.view(3, 16), second], 1), product

    check_on("avx2", lambda *x: (model(*x), swapped(*x)), torch.randn(6, 8), torch.randn(8, 8))
