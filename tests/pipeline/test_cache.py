import subprocess
import sys

import pytest
import torch
from support.helpers import assert_matches, build, randomized
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.lowering.kernels import executable
from torchkiln.targets import iree

X = torch.ones(2, 40)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_MB")
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*.code"))


@pytest.mark.parametrize("weights", [None, "w.safetensors"])
def test_new_weights_reuse_the_code_and_are_verified(folder, monkeypatch, weights):
    def net():
        layers = [nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(6272, 5)]
        return randomized(nn.Sequential(*layers))

    x, tuned = torch.randn(1, 32, 16, 16), net()
    first = torchkiln.compile(net(), (x,), weights=weights)
    monkeypatch.delattr(iree, "compile_input")
    monkeypatch.delattr(executable, "_build_body")
    again = torchkiln.compile(tuned, (x,), weights=weights, samples=False)
    for key in ("rewrites", "dispatches"):
        assert again.info[key] == first.info[key]
    assert (again.info["verification"]["status"], again.info["samples"]) == ("verified", 0)
    assert_matches(again, tuned, x)


def test_an_entry_holds_no_weights(folder):
    model = nn.Linear(40, 1000)
    build(model, X)
    (entry,) = entries(folder)
    assert entry.stat().st_size < model.weight.nbytes / 5
    assert model.bias.detach().numpy()[:4].tobytes() not in entry.read_bytes()


def test_whatever_shapes_the_code_is_in_the_key(folder):
    model = nn.Linear(40, 40)
    build(model, X)
    for filling in (1, 2):  # A uniform weight is a number in the kernel.
        nn.init.constant_(model.bias, filling)
        assert_matches(build(model, X), model, X)
    for slope in (0.1, 0.2):
        assert_matches(build(layer := nn.LeakyReLU(slope), -X), layer, -X)
    for _ in range(2):  # IREE's own kernels hold their small weights.
        assert_matches(build(small := nn.Linear(40, 3), X, portable=True), small, X)
    for most in (4, 8):
        module = build(model, X, dynamic=({0: Dim("n", max=most)},))
        assert module.info["sizes"]["s0"]["max"] == most
    assert len(entries(folder)) == 9


def test_a_damaged_entry_is_replaced(folder):
    model = nn.Linear(40, 40)
    build(model, X)
    (entry,) = entries(folder)
    whole = entry.read_bytes()
    for damaged in (whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:], b""):
        entry.write_bytes(damaged)
        assert_matches(build(model, X), model, X)
        assert entry.read_bytes() == whole


def test_the_oldest_entries_go_and_other_files_stay(folder, monkeypatch):
    build(nn.Linear(40, 41), X)
    (oldest,) = entries(folder)
    (folder / "mine.code").write_bytes(bytes(1 << 20))
    monkeypatch.setenv("KILN_CACHE_MB", str(2.5 * oldest.stat().st_size / 1e6))
    for width in (42, 43):
        build(nn.Linear(40, width), X)
    assert len(entries(folder)) == 3
    assert (folder / "mine.code").exists()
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
