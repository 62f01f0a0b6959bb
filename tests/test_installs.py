"""Each documented way to install, in a fresh environment outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from support.checkpoints import small_encoder

import torchkiln

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
MODEL = "import torch\ndef build():\n    return torch.nn.Softmax(0), (torch.ones(4),)\n"


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        (folder / "model.py").write_text(MODEL)
        np.save(folder / "x.npy", np.zeros(4, np.float32))

    def __call__(self, program, *arguments, status=0):
        tools = self.folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
        done = subprocess.run(
            [tools / program, *arguments], cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    run = Environment(tmp_path_factory.mktemp("full"))
    run("pip", "install", f"torch=={torch.__version__.partition('+')[0]}")
    return run


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_compiler(full, route):
    full("pip", "uninstall", "--yes", "torchkiln")
    if route == "wheel":
        full("pip", "wheel", "--no-deps", ROOT)
    full(
        "pip",
        "install",
        next(full.folder.glob("*.whl")) if route == "wheel" else f"git+{ROOT.as_uri()}",
    )
    assert "Verified" in full("kiln", "compile", "model.py:build", "-o", "m.vmfb", "--no-cache")
    assert "[0.25 0.25 0.25 0.25]" in full("kiln", "run", "m.vmfb", "x.npy")
    assert "py.typed" in full("pip", "show", "--files", "torchkiln")
    assert "kiln" in full("python", "-c", "import torch; print(torch.compiler.list_backends())")


def test_the_runtime_alone(tmp_path):
    run = Environment(tmp_path)
    run(
        "pip", "install", "--no-deps", "--no-compile", "-r", ROOT / "requirements-runtime.txt", ROOT
    )
    assert sum(file.lstat().st_size for file in (tmp_path / "venv").rglob("*")) < 150e6
    torchkiln.compile(torch.nn.Softmax(0), (torch.ones(4),)).save(tmp_path / "m.vmfb")
    assert "[0.25 0.25 0.25 0.25]" in run("kiln", "run", "m.vmfb", "x.npy")
    assert "Verified" in run("kiln", "inspect", "m.vmfb")
    assert "ok" in run("kiln", "check", "m.vmfb")
    assert "softmax" in run("kiln", "bench", "m.vmfb", "--seconds", "0", "--profile")
    for command in (["compile", "-o", "n.vmfb"], ["explain"]):
        assert "only the runtime is installed" in run("kiln", *command, "model.py:build", status=1)


def test_the_server_alone(tmp_path):
    run = Environment(tmp_path)
    run("pip", "install", "-r", ROOT / "requirements-serve.txt")
    run("pip", "install", "--no-deps", ROOT)
    assert "No module named 'torch'" in run("python", "-c", "import torch", status=1)
    module = torchkiln.compile(small_encoder(tmp_path / "checkpoint"), task="embed")
    module.save(tmp_path / "m.vmfb")
    command = [tmp_path / "venv/bin/kiln", "serve", "m.vmfb", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
            (found,) = client.embeddings.create(model="m", input="Hi").data
        finally:
            server.terminate()
    np.testing.assert_allclose(found.embedding, module.embed("Hi"), atol=1e-6)
