"""Branches and loops."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

from support.catalog import at_sizes


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.linear, x)


def branched(linear, x):
    return torch.cond(x.sum() > 0, lambda x: F.rms_norm(linear(x), [8]), torch.relu, (x,))


def uneven(_, x):
    return torch.cond(x.size(0) > 4, lambda x: x[:2] * 2, lambda x: x + 1, (x,))


def until_small(linear, x):
    def halved(count, x):
        return count + 1, linear(x).tanh() * x / 2

    return while_loop(lambda _, x: x.abs().max() > 0.01, halved, (torch.tensor(0), x))


def scanned(linear, x):
    def step(state, row):
        state = (linear(state) + row).tanh()
        return state, state.softmax(0)

    return scan(step, torch.zeros(8), x)


def mapped(linear, x):
    return map_rows(lambda row: torch.cond(row.sum() > 0, linear, torch.sin, (row,)), x)


def twice(_, x):
    """Two loops start from the same zeros, and each writes into what it carries."""

    def filling(scale):
        return lambda i, y: (i + 1, y.index_copy(0, i[None], x[:1] * scale + y.sum(0)))

    start = (torch.tensor(0), torch.zeros_like(x))
    return [while_loop(lambda i, _: i < 2, filling(k), start)[1] for k in (2, 3)], start[1] + x


def rescanned(_, x):
    return [scan(lambda y, row, k=k: (y + row, y * k), x[0], x, reverse=k == 2) for k in (1, 2)]


def from_constants(linear, x):
    """What each loop carries, or one branch gives, depends on no input, and is seen as a view."""

    def start(scale):
        return (torch.arange(8.0).view(1, 1, 8) * scale).sin()[0]

    def step(state, row):
        return (linear(state) + row).tanh(), state * row

    def turn(i, state):
        return i + 1, (linear(state) + x[:1]).tanh()

    chosen = torch.cond(x.sum() > 0, lambda x: x[:1] * 2, lambda _: start(3), (x,))
    looped = while_loop(lambda i, _: i < 3, turn, (torch.tensor(0), start(2)))[1]
    return scan(step, start(1), x)[1], looped, linear(chosen)


def cases():
    def rows(count):
        return torch.randn(count, 8) + (-1) ** count

    models = (branched, uneven, until_small, scanned, mapped, twice, rescanned, from_constants)
    return {model.__name__: at_sizes(Layers(model), rows, 6, 3, 20) for model in models}
