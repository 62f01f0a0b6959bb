"""Files as users really have them, and errors that name their cause."""

import errno
import os
import stat

import numpy as np
import pytest
import torch
from support.helpers import assert_matches, build
from torch import nn

import torchkiln
from torchkiln.cli import main
from torchkiln.targets import iree

SCRIPT = """import torch

class Minus(torch.nn.Module):
    def forward(self, a, b):
        return a - b

def build():
    return Minus(), (torch.ones(1), torch.ones(1))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "NET.PY").write_text(SCRIPT)
    assert main(["compile", f"{folder / 'NET.PY'}:build", "-o", str(folder / "m.vmfb")]) == 0
    np.save(folder / "a.npy", np.ones(1, np.float32))
    np.savez(folder / "five.npz", np.full(1, 5, np.float32))
    np.savez(folder / "two.npz", *np.ones((2, 1), np.float32))
    torch.save(torch.ones(1), folder / "t.pt")
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    return lambda *arguments: (main(["run", "m.vmfb", *arguments]), capsys.readouterr().err)


def test_a_named_npz_is_bound_by_name_and_suffixes_take_any_case(run):
    assert run("b=five.npz", "a.npy", "-o", "Y.NPZ")[0] == 0
    assert np.load("Y.NPZ")["output"] == -4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["b=two.npz", "a.npy"], "holds 2 arrays"),
        (["t.pt", "a.npy"], "is from torch.save"),
        (["a.npy", "a.npy", "-o", "y" * 300], "File name too long"),
        (["a.npy", "a.npy", "-o", "a.npy/y.npy"], "Not a directory"),
        (["a.npy", "x" * 300], "File name too long"),
    ],
)
def test_a_bad_file_names_its_cause(run, arguments, cause):
    status, error = run(*arguments)
    assert status == 1
    assert cause in error


def test_a_closed_folder(run, monkeypatch):
    """Permissions mean nothing to root, so the refusal is planted."""

    def closed(*_, **__):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    module = torchkiln.load("m.vmfb")
    with monkeypatch.context() as patch, pytest.raises(torchkiln.KilnError, match="denied"):
        patch.setattr("pathlib.Path.stat", closed)
        module.save("closed/m.vmfb")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "not writable" in run("a.npy", "a.npy", "-o", "y.npy")[1]


def test_a_full_temporary_folder(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(iree, "write_input", full)
    with pytest.raises(torchkiln.KilnError, match=r"No space left.*TMPDIR"):
        build(torch.relu, torch.ones(1))


def test_saving_keeps_a_files_mode_and_a_link_finds_its_weights(tmp_path):
    model, x, file = nn.Linear(40, 40), torch.randn(1, 40), tmp_path / "real" / "m.vmfb"
    file.parent.mkdir()
    file.touch(0o600)
    build(model, x, weights="w.safetensors").save(file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    (tmp_path / "link.vmfb").symlink_to(file)
    assert_matches(torchkiln.load(tmp_path / "link.vmfb"), model, x)


def test_quantizing_nothing_is_said(caplog):
    build(nn.MaxPool2d(3), torch.ones(1, 4, 5, 5), quantize="int8-weights")
    assert "the quantize option changed nothing" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_a_model_from_quantize_dynamic():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(torchkiln.KilnError, match=r"layer '0' is from .*int8-weights"):
        build(model, torch.ones(2, 4))


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.cond"),
        (lambda x: torch.cond(x.sum() > 0, torch.sum, torch.cos, (x,)), "Rewrite"),
        (lambda x: torch.view_as_complex(x), "view_as_real"),
        (lambda x: torch.view_as_complex(x).tan().real, ".real and .imag"),
    ],
)
def test_the_cause_the_line_and_the_remedy(function, remedy):
    with pytest.raises(torchkiln.KilnError, match=r"at test_messages.py:\d+") as refusal:
        build(function, torch.ones(4, 2))
    assert remedy in str(refusal.value)
    assert len(str(refusal.value)) < 500


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (torch.Tensor.to_sparse, "sparse_coo tensors are not supported; call .to_dense"),
        (torch.Tensor.to_sparse_csr, "sparse_csr tensors"),
        (torch.Tensor.chalf, "view_as_real"),
        (lambda x: x.to(torch.float8_e4m3fn), "float8_e4m3fn tensors are not supported"),
    ],
)
def test_an_input_that_numpy_cannot_hold(convert, cause):
    with pytest.raises(torchkiln.KilnError, match=cause):
        build(lambda x: x.to_dense().float(), convert(torch.eye(3)))
