"""A file is little more than its weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import assert_close, assert_matches, check
from support.machines import kernels_of
from torch import nn

import torchkiln


def compiled_size(model, x, folder, **options):
    module = torchkiln.compile(model, (x,), samples=False, **options)
    module.save(folder / "m.vmfb")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return sum(file.stat().st_size for file in folder.iterdir()) / weights


@pytest.mark.parametrize("weights", [None, "w.safetensors"])
def test_winograd_weights_are_transformed_at_the_start_and_held_once(tmp_path, weights):
    layer, x = nn.Conv2d(256, 256, 3, padding=1).requires_grad_(False), torch.randn(1, 256, 40, 40)
    other = {"wider": (layer, (torch.randn(1, 256, 40, 48),))}
    assert compiled_size(layer, x, tmp_path, weights=weights, entry_points=other) < 1.1
    module = torchkiln.load(tmp_path / "m.vmfb", threads=2)
    assert "winograd_6x6" in kernels_of(module)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(module, [x] * 12):
            assert_close(result, layer(x))
    prepared = sum(block.size for block in module._engine.prepared.values())
    assert prepared == layer.weight.nbytes // 9 * 64


class Tied(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.table = nn.Embedding(words, 200)

    def forward(self, ids):
        return self.table(ids).tanh() @ self.table.weight.T


@pytest.mark.parametrize("words", [2048, 2001])
def test_a_tied_embedding_is_stored_once(tmp_path, words):
    model, ids = Tied(words), torch.tensor([0, 77, words - 1])
    assert compiled_size(model, ids, tmp_path) < 1.1
    module = torchkiln.load(tmp_path / "m.vmfb")
    assert_matches(module, model, ids)
    with pytest.raises(torchkiln.KilnError, match="out of"):
        module(ids + 1)


def test_weights_are_linked_among_irees_own_constants():
    weight, scale = torch.randn(70, 40), torch.rand(40) + 1
    check(
        lambda x: ((x @ weight).cumsum(0) * scale, x.double() @ weight.double()), torch.randn(3, 70)
    )
