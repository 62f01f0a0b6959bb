"""A file holds nothing of the user's, and writing one destroys nothing of theirs."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from cli.test_commands import tiny_bert
from support.helpers import Function, assert_matches, build
from torch import nn

import torchkiln
from torchkiln import KilnError
from torchkiln.cli import main
from torchkiln.verify.samples import replay

X = torch.randn(2, 40)


@pytest.fixture(scope="module")
def pair():
    """Two models, and their modules with one name for the weights file."""
    models = [nn.Linear(40, 40) for _ in range(2)]
    return [(model, build(model, X, weights="w.safetensors")) for model in models]


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *arguments: (main(arguments), capsys.readouterr().err)


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"quantize": "int8-weights"}])
def test_no_value_of_the_example_is_stored(options, tmp_path):
    model = Function(lambda x, ids, age: (model.layer(x), model.table(ids), x[0, 0] * age))
    model.layer, model.table = nn.Linear(40, 40), nn.Embedding(5000, 2)
    example = X + 7, torch.randint(1000, 5000, (9,)), torch.tensor(57.25)
    torchkiln.compile(model, example, **options).save(tmp_path / "m.vmfb")
    content, module = (tmp_path / "m.vmfb").read_bytes(), torchkiln.load(tmp_path / "m.vmfb")
    floats = (example[0], example[2], model(*example)[0].detach())
    assert not any(y.numpy().tobytes() in content for x in floats for y in x.flatten()[:20])
    assert example[1][:2].numpy().tobytes() not in content
    assert os.fsencode(os.path.dirname(__file__)) not in content
    assert [x.passed for x in replay(module)] == [True] * 3


def test_check_says_so_if_no_drawn_input_is_valid(kiln):
    def picky(x):
        return torch.arange(3.0)[x - 7770]

    torchkiln.compile(Function(picky), (torch.tensor([7770, 7772]),)).save("m.vmfb")
    status, said = kiln("check", "m.vmfb")
    assert status == 1
    assert "refused every input that was drawn" in said


def test_an_absolute_path_for_the_weights_is_stored_as_a_relative_one(tmp_path):
    home, model = tmp_path / "alice", nn.Linear(40, 40)
    (home / "data").mkdir(parents=True)
    module = build(model, X, weights=home / "data" / "w.safetensors")
    module.save(home / "m.vmfb")
    assert b"alice" not in (home / "m.vmfb").read_bytes() + pickle.dumps(module)
    moved = torchkiln.load(home.rename(tmp_path / "moved") / "m.vmfb")
    assert moved.info["weights"]["path"] == "data/w.safetensors"
    assert_matches(moved, model, X)


def test_no_output_replaces_a_checkpoint_by_any_path(kiln, tmp_path):
    tiny_bert().save_pretrained("ck")
    os.symlink("ck/model.safetensors", "link.vmfb")
    os.symlink("ck", "alias")
    before = {x: x.read_bytes() for x in (tmp_path / "ck").iterdir()}
    for options in (
        ("-o", "ck/model.vmfb", "--weights", "ck/model.safetensors"),
        ("-o", "m.vmfb", "--weights", "alias/../ck/config.json"),
        ("-o", "link.vmfb"),
        ("-o", "alias/config.json", "--target", "tosa"),
    ):
        status, said = kiln("compile", "hf:ck", *options)
        assert status == 1
        assert "it exists, and is not" in said
    with pytest.raises(KilnError, match="not a weights file that torchkiln wrote"):
        build(nn.Linear(40, 40), X, weights="model.safetensors").save("ck/m.vmfb")
    assert {x: x.read_bytes() for x in (tmp_path / "ck").iterdir()} == before


def test_one_modules_weights_are_not_replaced_by_anothers(pair, tmp_path):
    (first, one), (second, other) = pair
    one.save(tmp_path / "a.vmfb")
    with pytest.raises(KilnError, match="weights of another module"):
        other.save(tmp_path / "b.vmfb")
    one.save(tmp_path / "copy.vmfb")
    with pytest.raises(KilnError, match="weights of another module"):
        other.save(tmp_path / "a.vmfb")
    assert_matches(torchkiln.load(tmp_path / "a.vmfb"), first, X)
    (tmp_path / "copy.vmfb").unlink()
    other.save(tmp_path / "a.vmfb")  # Compiling again replaces a module's own.
    assert_matches(torchkiln.load(tmp_path / "a.vmfb"), second, X)


def test_run_replaces_only_arrays_that_it_does_not_read(kiln, pair):
    pair[0][1].save("m.vmfb")
    np.save("x.npy", X)
    torch.save(X, "other.npz")
    for output in ("m.vmfb", "./x.npy", "w.safetensors", "other.npz"):
        assert kiln("run", "m.vmfb", "input=x.npy", "-o", output)[0] == 1
    assert [kiln("run", "m.vmfb", "x.npy", "-o", "y.npy")[0] for _ in range(2)] == [0, 0]
    np.testing.assert_array_equal(np.load("x.npy"), X)


def test_outputs_whose_names_collide_are_all_written(kiln):
    build(lambda x: {"a": (x + 1, x + 2), "a.0": x + 3}, torch.zeros(1)).save("m.vmfb")
    np.save("x.npy", np.zeros(1))
    assert kiln("run", "m.vmfb", "x.npy", "-o", "y.npz")[0] == 0
    assert {k: x.item() for k, x in np.load("y.npz").items()} == {"a.0": 1, "a.1": 2, "a.0_2": 3}


def test_copying_over_a_loaded_weights_file_changes_no_answer(pair, tmp_path):
    for name, (_, module) in zip("ab", pair):
        (tmp_path / name).mkdir()
        module.save(tmp_path / name / "m.vmfb")
    os.utime(tmp_path / "a/w.safetensors", (0, 0))
    copied, mapped = (torchkiln.load(tmp_path / "a/m.vmfb", check_weights=x) for x in (True, False))
    assert_matches(mapped, pair[0][0], X)
    shutil.copyfile(tmp_path / "b/w.safetensors", tmp_path / "a/w.safetensors")
    assert_matches(copied, pair[0][0], X)
    for use in (lambda: mapped(X), lambda: mapped(X.numpy()), lambda: pickle.dumps(mapped)):
        with pytest.raises(KilnError, match="was written to after it was loaded"):
            use()


@pytest.mark.parametrize("verify", [True, False])
def test_no_sample_holds_what_eager_left_unwritten(verify):
    """Given offsets that do not rise, eager returns whatever was in memory."""
    model = nn.EmbeddingBag(5000, 8, mode="sum")
    example = torch.arange(900), torch.arange(300) * 3
    module = torchkiln.compile(model, example, verify=verify)
    assert module.info["samples"] == verify
    assert all(outcome.passed for outcome in replay(module))
