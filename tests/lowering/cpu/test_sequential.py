"""Recurrent layers, Fourier transforms and suppression, at drawn sizes."""

import math

import pytest
import torch
from hypothesis import strategies as st
from support.catalog import at_sizes, detection
from support.drawn_cases import drawn
from support.helpers import assert_close, build, check
from support.machines import kernels_of
from torch import nn

from torchkiln import KilnError, load


@drawn(
    st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    st.sampled_from([1, 16, 17, 70, 200]),
    st.sampled_from([1, 2, 7, 13]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float32, torch.float64]),
    machines=["host", "avx2"],
)
def test_any_recurrent_layer(kind, width, batch, is_dynamic, dtype):
    sizes = [(4, max(batch, 2)), (9, 1)] if is_dynamic else [(4, batch)]
    model = kind(5, width, bidirectional=batch == 7, dtype=dtype)
    return at_sizes(model, lambda size: torch.randn(*size, 5, dtype=dtype), *sizes)


def transformed(length, name, *rows):
    def model(x):
        y = getattr(torch.fft, name)(x[0] if name == "rfft" else torch.complex(*x), length)
        return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y

    return at_sizes(model, lambda rows: torch.randn(2, rows, length), *rows)


@drawn(st.integers(1, 3000), st.sampled_from(["rfft", "ifft", "irfft"]), machines=["host"])
def test_any_length_of_transform(length, name):
    return transformed(length, name, 3)


def test_an_overlap_that_equals_the_threshold():
    """In f32, 3/10 is above 0.3 and 7/10 below 0.7."""
    boxes = torch.tensor([[0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 7, 1], [4, 4, 4, 4.0]])

    def model(boxes):
        return [detection.ops.nms(boxes, torch.ones(4), limit) for limit in (0.3, 0.7, 0.5)]

    check(model, boxes)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: detection.ops.nms(x[:, 1:], torch.ones(3), 0.5),
        lambda x: torch.ops.kiln.batched_nms(x[:, 1:], torch.ones(3), x[:, 0], 0.5),
        lambda x: detection.ops.roi_align(x[None, None], x.float(), 1.0, 2, 2, 2, False),
    ],
    ids=["nms", "batched_nms", "roi_align"],
)
def test_detection_refuses_integers_as_torchvision_does(model):
    with pytest.raises(KilnError, match=r"test_sequential.py:\d+: its \w+ must be floats"):
        build(model, torch.zeros(3, 5, dtype=torch.int64))


def test_more_workers_than_cores_take_their_steps_together(tmp_path):
    model, x = nn.LSTM(4, 300).requires_grad_(False), torch.randn(60, 2, 4)
    build(model, x).save(tmp_path / "m.vmfb")
    results = [load(tmp_path / "m.vmfb", threads=count)(x) for count in (1, 2, 5, 32)]
    assert_close(results[0], model(x))
    assert all(torch.equal(result[0], results[0][0]) for result in results)


@drawn(
    st.lists(st.sampled_from([8, 4, 2, 3, 5, 7]), min_size=1, max_size=4),
    st.sampled_from(["rfft", "ifft", "irfft"]),
    st.sampled_from([3, 16, 37]),
    machines=["avx2"],
    kernel="fft",
)
def test_any_radices(radices, name, rows):
    return transformed(math.prod(radices), name, *[rows, 1][: 1 + (rows == 16)])


@drawn(
    st.lists(st.sampled_from([8, 4, 2, 3, 5, 7]), min_size=1, max_size=3),
    st.sampled_from(["rfft", "ifft", "irfft"]),
    st.sampled_from([16, 1, 3, 8, 37]),
    st.booleans(),
    st.booleans(),
    machines=["avx2", "avx512"],
    kernel="fft",
)
def test_any_transform_of_columns(radices, name, columns, is_dynamic, has_window):
    length = math.prod(radices)

    def model(x):
        parts = [y * torch.arange(length)[:, None].cos() for y in x] if has_window else x
        signal = parts[0] if name == "rfft" else torch.complex(*parts)
        y = getattr(torch.fft, name)(signal, length, dim=1)
        return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y

    sizes = [max(columns, 2), 1, 21] if is_dynamic else [columns]
    return at_sizes(model, lambda columns: torch.randn(2, 3, length, columns), *sizes)


def test_a_transform_of_planes_is_four_kernels():
    module = check(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2), torch.randn(5, 24, 40))
    assert kernels_of(module) == ["fft"] * 4
