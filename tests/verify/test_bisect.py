import inspect

import pytest
import torch
from support.helpers import randomized
from torch import nn

import torchkiln
from torchkiln.dialect import BatchNorm
from torchkiln.lowering.cpu.conv import winograd_weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = (
            nn.Conv2d(3, 32, 1),
            nn.Conv2d(32, 32, 3),
            nn.BatchNorm2d(32),
        )

    def forward(self, x):
        x = self.first(x).tanh()
        y = self.second(x)
        y = self.norm(y)
        return y.relu() + x[..., 1:-1, 1:-1]


def line_of(text):
    lines, start = inspect.getsourcelines(Net)
    return f"test_bisect.py:{start + next(i for i, line in enumerate(lines) if text in line)}"


def complaint():
    with pytest.raises(torchkiln.KilnError) as caught:
        torchkiln.compile(randomized(Net()), (torch.randn(1, 3, 26, 26),))
    return str(caught.value)


def test_a_wrong_fold_is_traced_to_its_batch_norm(monkeypatch):
    read = BatchNorm.read
    monkeypatch.setattr(BatchNorm, "read", lambda op: read(op).but(epsilon=0.1))
    said = complaint()
    assert (
        f"batch_norm_legit_no_training at {line_of('self.norm(y)')}: its error against f64" in said
    )
    assert said.endswith("--exact does not cure it.\n--portable does not cure it.")


def test_a_wrong_winograd_transform_is_cured_by_either_flag(monkeypatch):
    right = winograd_weights._factors
    monkeypatch.setattr(winograd_weights, "_factors", lambda *forms: right(*forms) + 0.01)
    said = complaint()
    assert f"It first departs at aten.convolution at {line_of('self.second(x)')}" in said
    assert said.endswith("--exact cures it.\n--portable cures it.")
