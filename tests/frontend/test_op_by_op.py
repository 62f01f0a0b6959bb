"""Which programs are decomposed one op at a time. Either way the result is eager's."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import Function, check
from torch import nn

from torchkiln.frontend.decompose import driver, op_by_op


def in_place(x):
    y = (x * 2).add_(1)
    return y.relu_().t(), y


def after_a_dead_view(x):
    y = x + 1
    total = y[0].sum()
    return y.mul_(total)


def under_a_live_view(x):
    y = x + 1
    row = y[0]
    y.mul_(2)
    return row


def through_a_view(x):
    y = x + 1
    y[0] = 5
    return y


class Statistics(nn.Module):
    """Batch norm changes its buffers, though its schema does not say so."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, momentum=0.5)

    def forward(self, x):
        return self.norm(x) + self.norm.running_mean


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3, 4))

    def forward(self, x):
        return self.total.add_(x).mul_(0.5) + 0


@pytest.mark.parametrize(
    ("model", "is_op_by_op"),
    [
        (in_place, True),
        (after_a_dead_view, True),
        (Total(), True),
        (lambda x: (x * 0.0, x * -0.0, x.int() + 1, x.int() + 1.0, x.int() + True), True),
        (lambda x: (torch.addcmul(x, x, x), torch.addcmul(x, x + 1, x + 2)), True),
        (under_a_live_view, False),
        (through_a_view, False),
        (Statistics(), False),
        (lambda x: x + x[0, 0].item(), False),
    ],
)
def test_what_an_op_alone_can_show(monkeypatch, model, is_op_by_op):
    results = []

    def noting(*arguments):
        results.append(op_by_op.decompose_op_by_op(*arguments))
        return results[-1]

    monkeypatch.setattr(driver, "decompose_op_by_op", noting)
    check(model, torch.randn(3, 4), verify=True)
    assert (results[0] is not None) == is_op_by_op


def test_a_layer_that_repeats_is_traced_once(monkeypatch):
    def deep(x):
        for _ in range(20):
            x = F.hardswish(x) + 0.5
        return x

    traces, make_fx = [], op_by_op.make_fx
    monkeypatch.setattr(op_by_op, "make_fx", lambda *a, **k: traces.append(a) or make_fx(*a, **k))
    check(Function(deep), torch.randn(5))
    assert len(traces) == 1
