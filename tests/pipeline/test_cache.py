import subprocess
import sys

import pytest
import torch
from helpers import assert_matches, build
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.ir.rewrite import Pass
from torchkiln.targets import iree

X = torch.ones(2, 40)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_MB")
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*.vmfb"))


@pytest.mark.parametrize("weights", [None, "w.safetensors"])
def test_a_hit_skips_the_passes_and_iree_but_is_verified(folder, monkeypatch, weights):
    model = nn.Linear(40, 40)
    first = torchkiln.compile(model, (X,), weights=weights)
    monkeypatch.delattr(iree, "compile_input")
    monkeypatch.delattr(Pass, "run")
    again = torchkiln.compile(model, (torch.randn(2, 40),), weights=weights, samples=False)
    assert again.info["rewrites"] == first.info["rewrites"]
    assert (again.info["verification"]["status"], again.info["samples"]) == ("verified", 0)
    assert_matches(again, model, X)


def test_whatever_shapes_the_module_is_in_the_key(folder):
    model = nn.Linear(40, 40)
    build(model, X)
    for tensor in (model.weight, model.bias):
        tensor.data.view(-1)[-1] += 1
        assert_matches(build(model, X), model, X)
    build(model, X, portable=True)
    for most in (4, 8):
        assert (
            build(model, X, dynamic=({0: Dim("n", max=most)},)).info["sizes"]["s0"]["max"] == most
        )
    assert len(entries(folder)) == 6


def test_a_damaged_entry_is_replaced(folder):
    model = nn.Linear(40, 40)
    build(model, X)
    (entry,) = entries(folder)
    whole = entry.read_bytes()
    entry.write_bytes(whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:])
    assert_matches(build(model, X), model, X)
    assert_matches(torchkiln.load(entry), model, X)


def test_the_oldest_entries_go_and_other_files_stay(folder, monkeypatch):
    build(nn.Linear(40, 40), X)
    (oldest,) = entries(folder)
    (folder / "mine.vmfb").write_bytes(bytes(1 << 20))
    monkeypatch.setenv("KILN_CACHE_MB", str(2.5 * oldest.stat().st_size / 1e6))
    for _ in range(2):
        build(nn.Linear(40, 40), X)
    assert len(entries(folder)) == 3
    assert (folder / "mine.vmfb").exists()
    assert not oldest.exists()


def test_off_or_unusable(folder):
    model = nn.Linear(40, 40)
    build(model, X, cache=False)
    assert not folder.exists()
    folder.write_text("a file where the folder should be")
    assert_matches(build(model, X), model, X)


@pytest.mark.slow
def test_concurrent_compiles_share_an_entry(folder):
    script = "import torch, torchkiln; torchkiln.compile(torch.nn.ReLU(), (torch.ones(3),))"
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(folder.iterdir())) == 1
