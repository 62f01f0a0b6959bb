"""Every schedule that a family lists gives eager's result."""

import pytest
import torch
import torch.nn.functional as F
from support.drawn_cases import Case, check_every_schedule
from support.machines import MACHINES, check_on, kernels_of
from torch import nn, randn


def after_relu(layer, *shape):
    """The ReLU can be the layer's prologue."""
    return Case(nn.Sequential(nn.ReLU(), layer), (randn(shape),))


def channels_last(layer, *shape):
    image = randn(shape)
    return Case(lambda x: layer(x.relu().permute(0, 3, 1, 2)).permute(0, 2, 3, 1), (image,))


def masked_attention(queries, keys):
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys // 2)
    operands = randn(1, 4, queries, 20), randn(1, 2, keys, 20), randn(1, 2, keys, 20)
    return Case(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), (*operands, mask))


def inverted_residual():
    layers = nn.Conv2d(5, 40, 1), nn.ReLU6(), nn.Conv2d(40, 40, 3, 2, 1, groups=40)
    return Case(nn.Sequential(*layers), (randn(1, 5, 37, 41),))


CASES = {
    "matmul": lambda: after_relu(nn.Linear(300, 37), 401, 300),
    "matmul of one row": lambda: after_relu(nn.Linear(301, 37), 1, 301),
    "matmul by an input": lambda: Case(F.linear, (randn(29, 70), randn(37, 70))),
    "pdist": lambda: Case(lambda x: F.pdist(x, 1), (randn(75, 9),)),
    "conv": lambda: channels_last(nn.Conv2d(35, 21, 3, 2, 1), 3, 45, 70, 35),
    "winograd": lambda: channels_last(nn.Conv2d(17, 21, 3, 1, 1), 1, 23, 30, 17),
    "window": lambda: channels_last(nn.Conv2d(11, 11, 3, 1, 2, 2, 11), 1, 9, 29, 11),
    "pointwise_depthwise": inverted_residual,
    "attention": lambda: masked_attention(45, 150),
    "decode_attention": lambda: masked_attention(1, 150),
    "map along rows": lambda: Case(lambda x: x.softmax(-1), (randn(70, 333),)),
    "map across rows": lambda: Case(lambda x: x - x.mean(1, keepdim=True), (randn(3, 70, 160),)),
    "transpose": lambda: Case(lambda x: x.mT.contiguous(), (randn(3, 170, 133),)),
    "recurrent": lambda: Case(nn.RNN(9, 45), (randn(6, 7, 9),)),
}


@pytest.mark.drawn
@pytest.mark.parametrize("name", CASES)
def test_every_listed_schedule(name):
    check_every_schedule(name.split()[0], CASES[name], **MACHINES["avx2"])


def test_a_picker_sees_every_family_with_the_default_first():
    seen = []

    def last(_op, candidates):
        seen.append(candidates)
        return [x for x in candidates if x.family != "winograd"][-1]

    layer, x = nn.Conv2d(64, 64, 3, padding=1), randn(1, 64, 30, 30)
    assert "conv" not in kernels_of(check_on("avx2", layer, x))
    assert "conv" in kernels_of(check_on("avx2", layer, x, picker=last))
    (candidates,) = (x for x in seen if x[0].family == "winograd")
    assert {x.family for x in candidates} == {"winograd", "conv"}
    assert len(set(candidates)) == len(candidates)
