"""Recurrent networks."""

import torch
from torch import nn

from support.catalog import at_sizes


def cases():
    def steps(size):
        return torch.randn(*size, 12)

    def with_state(size):
        return steps(size), torch.randn(4, size[1], 20)

    sizes = ((5, 3), (40, 13), (1, 1))
    return {
        "lstm": at_sizes(nn.LSTM(12, 33, 2, bidirectional=True), steps, *sizes),
        "gru": at_sizes(nn.GRU(12, 20, 2, bidirectional=True), with_state, *sizes),
        "tanh": at_sizes(nn.RNN(12, 70, batch_first=True), steps, *sizes),
        "relu": at_sizes(nn.RNN(12, 8, 1, "relu", bias=False), steps, (7,), (2,)),
        "projected": at_sizes(nn.LSTM(12, 16, proj_size=5), steps, *sizes),
    }
