import pytest
import torch
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.common.cpus import host_architecture

# Valgrind has no AVX-512.
LEVEL = "x86-64-v3" if host_architecture() == "x86_64" else "host"


class Net(nn.Module):
    """It has a lookup, a branch, a loop, a size that depends on values and Winograd's weights."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(20, 64), nn.Linear(64, 64)
        self.conv = nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, ids, image, turns):
        x = self.table(ids)
        x = torch.cond(x.sum() > 0, self.layer, lambda x: x * 2, (x,))
        _, x = torch.while_loop(
            lambda i, x: i < turns, lambda i, x: (i + 1, self.layer(x).tanh()), (turns * 0, x)
        )
        return x, ids[ids > 5], self.conv(image).tanh(), image


class Log(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.calls = nn.Buffer(torch.zeros(3, 2)), nn.Buffer(torch.tensor(10.0))

    def forward(self, row, position):
        self.rows[position] = row
        row.mul_(2)
        return self.rows.sum() + self.calls.add_(1)


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """A folder with net.vmfb, net.so and their weights file, and an example call."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("net")
    inputs = torch.arange(5) * 3, torch.randn(1, 32, 16, 16), torch.tensor(2)
    module = torchkiln.compile(
        Net().eval(),
        inputs,
        dynamic_shapes=({0: Dim("rows", min=1, max=64)}, None, None),
        entry_points={"log": (Log(), (torch.ones(2), torch.tensor([0])))},
        weights="net.safetensors",
        cpu=LEVEL,
    )
    module.save(folder / "net.vmfb")
    module.save(folder / "net.so")
    return folder, [x.numpy() for x in inputs]
