import hashlib
import json
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import assert_matches, build

import torchkiln
from torchkiln.runtime import engine

IDS, MASK = np.arange(6).reshape(2, 3), np.ones((2, 3), np.float32)


def test_a_thousand_damaged_files_are_refused(encoder_path, tmp_path):
    content, chance, path = encoder_path.read_bytes(), random.Random(0), tmp_path / "damaged.vmfb"
    for trial in range(1000):
        # Half of the trials aim at the metadata and the footer, which are a small part.
        place = (
            chance.randrange(len(content))
            if trial % 2
            else len(content) - 1 - chance.randrange(trial + 1)
        )
        damaged = bytearray(content[:place] if trial % 3 == 0 else content)
        if trial % 3:
            damaged[place] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(torchkiln.KilnError):
            torchkiln.load(path)


def rewritten(path, target, change=lambda text: text, version=1):
    """A file with other metadata and a valid checksum, written from docs/format.md."""
    content = path.read_bytes()
    image, data, length, _ = struct.unpack_from("<QQQI", content, len(content) - 68)
    text = change(content[image + data : image + data + length])
    signed = content[: image + data] + text + struct.pack("<QQQI", image, data, len(text), version)
    target.write_bytes(signed + hashlib.sha256(signed).digest() + b"TORCHKLN")
    return target


def with_field(section, key, value):
    def change(text):
        fields = json.loads(text)
        fields[section][key] = value
        return json.dumps(fields).encode()

    return change


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": 99}, "format version 99"),
        ({"change": with_field("versions", "iree", "99.0.0")}, "needs IREE's runtime 99"),
        ({"change": with_field("hardware", "architecture", "riscv64")}, "is for riscv64"),
        ({"change": lambda text: b"[" * 100_000}, "nested more than"),
        ({"change": lambda text: b" " * (65 << 20)}, "MiB of metadata"),
        ({"change": lambda text: b"{}"}, "malformed"),
    ],
)
def test_metadata_that_we_cannot_serve(encoder_path, tmp_path, options, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        torchkiln.load(rewritten(encoder_path, tmp_path / "m.vmfb", **options))


def test_missing_cpu_features_name_the_flag(encoder_path, tmp_path, monkeypatch):
    path = rewritten(
        encoder_path, tmp_path / "m.vmfb", with_field("hardware", "features", ["AVX2"])
    )
    monkeypatch.setattr("torchkiln.runtime.format.levels.host_features", frozenset)
    with pytest.raises(torchkiln.KilnError, match=r"lacks: AVX2\. Compile it with --cpu"):
        torchkiln.load(path)


def test_a_module_for_another_cpu_compiles_unverified(tmp_path):
    other = "x86-64-v3" if engine.host_architecture() == "aarch64" else "armv8-a"
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.GELU())
    module = torchkiln.compile(model, (torch.ones(1, 16, 20, 20),), cpu=other)
    assert module.info["verification"]["status"] == "unverified"


def test_files_that_are_not_ours(encoder_path, tmp_path):
    (tmp_path / "plain.vmfb").write_bytes(torchkiln.load(encoder_path)._engine.archive.image)
    (tmp_path / "empty.vmfb").touch()
    cases = {
        "plain.vmfb": "not written by torchkiln",
        "empty.vmfb": "not a torchkiln module",
        "none": "cannot read",
        "": "not a file",
    }
    for name, message in cases.items():
        with pytest.raises(torchkiln.KilnError, match=message):
            torchkiln.load(tmp_path / name)


def test_truncating_the_file_after_loading_does_no_harm(module, encoder_path, tmp_path):
    path = Path(shutil.copy(encoder_path, tmp_path))
    loaded = torchkiln.load(path)
    path.write_bytes(b"")
    assert np.array_equal(loaded(IDS, MASK), module(IDS, MASK))


def test_running_imports_neither_torch_nor_a_compiler(encoder_path):
    script = (
        "import sys, torchkiln; y = torchkiln.load(sys.argv[1])([[1, 2]], [[1.0, 1.0]]);"
        "print(y.shape, {'torch', 'torch_mlir', 'iree.compiler'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, encoder_path], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr, done.returncode) == ("(1, 512) set()\n", "", 0)


def test_mpi_variables_change_nothing(encoder_path):
    command = [
        sys.executable,
        "-m",
        "torchkiln",
        "bench",
        encoder_path,
        "--seconds=0.01",
        "--profile",
    ]
    done = subprocess.run(command, env=os.environ | {"PMI_SIZE": "1"}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_iree_run_module_needs_no_extra_flag(tmp_path):
    model, x = torch.nn.Conv2d(64, 64, 3), torch.randn(1, 64, 30, 30)
    build(model, x).save(tmp_path / "m.vmfb")
    np.save(tmp_path / "x.npy", x)
    tool = Path(sys.executable).with_name("iree-run-module")
    subprocess.run(
        [tool, "--module=m.vmfb", "--function=main", "--input=@x.npy", "--output=@y.npy"],
        cwd=tmp_path,
        check=True,
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x).detach(), atol=1e-4)


def test_external_weights(tmp_path):
    x, models = torch.randn(2, 300), [torch.nn.Linear(300, 200) for _ in "ab"]
    for name, model in zip("ab", models):
        build(model, x, weights=f"{name} é.safetensors").save(tmp_path / f"{name}.vmfb")
    path, weights = tmp_path / "a.vmfb", tmp_path / "a é.safetensors"
    assert path.stat().st_size < weights.stat().st_size / 5
    assert_matches(torchkiln.load(path), models[0], x)
    with pytest.raises(torchkiln.KilnError, match="not the weights file"):
        torchkiln.load(path, weights=tmp_path / "b é.safetensors", check_weights=False)
    content = bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    with pytest.raises(torchkiln.KilnError, match="damaged"):
        torchkiln.load(path)
    assert torchkiln.load(path, check_weights=False).info["weights"]["size"] == len(content)
    weights.unlink()
    with pytest.raises(torchkiln.KilnError, match="beside the module"):
        torchkiln.load(path)
