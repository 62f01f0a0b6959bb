import pytest
import torch
from torch import nn
from torch.export import Dim

import torchkiln


class Encoder(nn.Module):
    """Large enough to run on several threads, with a lookup and sizes that must agree."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(50, 256), nn.Linear(256, 512)

    def forward(self, ids, mask):
        return self.mix(self.table(ids) * mask[..., None]).sum(1)


@pytest.fixture(scope="session")
def encoder():
    torch.manual_seed(0)
    return Encoder().requires_grad_(False)


@pytest.fixture(scope="session")
def encoder_path(encoder, tmp_path_factory):
    axes = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=16)}
    path = tmp_path_factory.mktemp("encoder") / "encoder.vmfb"
    example = torch.randint(50, (2, 5)), torch.rand(2, 5)
    torchkiln.compile(encoder, example, dynamic_shapes=(axes, axes)).save(path)
    return path


@pytest.fixture(scope="session")
def module(encoder_path):
    return torchkiln.load(encoder_path, threads=2)
