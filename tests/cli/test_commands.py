import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import torchkiln
from torchkiln.cli import main

SCRIPT = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x, offset):
        return {"y": self.linear(x) + offset, "total": x.sum()}

def build():
    torch.manual_seed(0)
    print("building")
    return Net(), (torch.randn(1, 4), torch.ones(3))

def broken():
    return 1 / 0

def unsupported():
    return torch.nn.Dropout(), torch.ones(2)
"""


@pytest.fixture
def kiln(capsys, tmp_path, monkeypatch):
    folder = tmp_path / 'a "folder" é'
    folder.mkdir()
    (folder / "my net.py").write_text(SCRIPT)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, status=0):
        code, printed = main(arguments), capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_compile_inspect_run_check_and_bench(kiln):
    said = kiln(
        "compile",
        "my net.py:build",
        "-o",
        "m.vmfb",
        "--dynamic",
        "x:0=1..9",
        "--dump-ir",
        "ir",
        "--timings",
    )
    for row in ("export", "compile", "verify", "total"):
        assert re.search(rf"^{row} +\d+\.\d\d +\d+\.\d\d$", said, re.M)
    assert re.search(r"Verified against eager PyTorch in \d+ calls", said)
    assert "building" not in said
    info = json.loads(kiln("inspect", "m.vmfb", "--json"))
    assert info == torchkiln.load("m.vmfb").info
    assert info["inputs"][0] == {"name": "x", "shape": ["s0", 4], "dtype": "f32"}
    assert "s0 = 1..9" in kiln("inspect", "m.vmfb")

    np.save("x.npy", np.ones((5, 4)))
    np.savez("rest.npz", offset=np.zeros(3))
    kiln("run", "m.vmfb", "rest.npz", "x.npy", "-o", "out.npz")
    assert np.load("out.npz")["total"] == 20
    assert "2 outputs" in kiln("run", "m.vmfb", "x=x.npy", "rest.npz", "-o", "out.npy", status=1)
    assert "'offset' is missing" in kiln("run", "m.vmfb", "x.npy", status=1)
    assert "not a .npy" in kiln("run", "m.vmfb", "m.vmfb", "my net.py", status=1)
    assert kiln("check", "m.vmfb").count(" ok") == 2

    timed = json.loads(
        kiln("bench", "m.vmfb", "--seconds", "0", "--profile", "--json", "--input", "x=9x4")
    )
    (matmul,) = (row for row in timed["profile"] if row["op"] == "matmul")
    assert matmul["source"] == "my net.py:10"
    assert sum(row["share"] for row in timed["profile"]) == pytest.approx(1)

    assert sorted(os.listdir("ir"))[:2] == ["1-import.mlir", "2-raise.mlir"]
    assert "kiln.matmul" in kiln("opt", "ir/1-import.mlir", "--pass", "raise")


def test_check_fails_on_a_mismatch(kiln):
    kiln("compile", "my net.py:build", "-o", "m.vmfb")
    module = torchkiln.load("m.vmfb")
    archive = module._engine.archive
    archive.metadata.samples[0].expected[1] = archive.store("total", np.float32([1e6]))
    module.save("m.vmfb")
    assert "1 of 2 outputs differ" in kiln("check", "m.vmfb", status=3)
    kiln("compile", "my net.py:build", "-o", "m.vmfb", "--no-samples")
    assert "holds no samples" in kiln("check", "m.vmfb", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.pt2"], "does not exist"),
        (["garbage.pt2"], "not an exported program"),
        (["checkpoint.pt"], "is a checkpoint"),
        (["script.pt"], "is TorchScript"),
        (["model.onnx"], "is ONNX"),
        (["my net.py:biuld"], "Did you mean 'build'"),
        (["my net.py:broken"], "ZeroDivisionError at my net.py:18"),
        (["my net.py:unsupported"], "random numbers"),
        (["my net.py:build", "--input", "x=1x5"], "fails on the example inputs at my net.py:10"),
        (["my net.py:build", "--input", "y=1x4"], "no tensor input 'y'"),
        (["my net.py:build", "--input", "x=99999x99999x99999"], "past the limit"),
        (["my net.py:build", "--dynamic", "x:1"], "cannot be as dynamic as asked at my net.py:10"),
        (["hf:."], "cannot load"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_failed_compile_is_brief_and_keeps_the_old_file(kiln, arguments, message):
    for name, content in {
        "m.vmfb": b"old",
        "garbage.pt2": b"PK\x03\x04 no",
        "model.onnx": b"\x08\x0a\x12\x07pytorch",
    }.items():
        with open(name, "wb") as file:
            file.write(content)
    torch.save({"weight": torch.ones(1)}, "checkpoint.pt")
    torch.jit.script(torch.nn.ReLU()).save("script.pt")
    before = set(os.listdir())
    said = kiln("compile", *arguments, "-o", "m.vmfb", status=1)
    assert message in said
    assert len(said.splitlines()) <= 4
    assert set(os.listdir()) - {"__pycache__"} == before
    assert os.path.getsize("m.vmfb") == 3


def tiny_bert():
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    return transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()


def test_a_transformers_folder(kiln):
    model = tiny_bert()
    model.save_pretrained("bert")
    kiln("compile", "hf:bert", "-o", "m.vmfb", "--weights", "bert/w.safetensors")
    ids = torch.randint(20, (3, 50))
    torch.testing.assert_close(
        torchkiln.load("m.vmfb")(ids), dict(model(ids)), rtol=1e-4, atol=1e-4
    )


def test_a_repositorys_code_runs_only_when_asked(kiln):
    os.mkdir("custom")
    with open("custom/config.json", "w") as config, open("custom/own.py", "w") as code:
        json.dump({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, config)
        code.write("open('ran', 'w').close()")
    assert "--trust-remote-code" in kiln("compile", "hf:custom", "-o", "m.vmfb", status=1)
    assert not os.path.exists("ran")


def test_a_pt2_compiles_without_its_library_and_shows_progress_on_a_terminal(kiln):
    torch.export.save(torch.export.export(tiny_bert(), (torch.randint(20, (1, 7)),)), "bert.pt2")
    script = (
        "import sys; sys.modules['transformers'] = None; from torchkiln.cli import main; "
        "sys.exit(main())"
    )
    terminal, other_end = pty.openpty()
    command = [sys.executable, "-c", script, "compile", "bert.pt2", "-o", "m.vmfb"]
    subprocess.run(command, stderr=other_end, check=True, env=os.environ | {"NO_COLOR": "1"})
    shown = os.read(terminal, 4096).decode()
    assert [line.split()[0] for line in shown.splitlines()][:3] == ["load", "export", "import"]
    assert "\x1b" not in shown
    assert list(torchkiln.load("m.vmfb")([[1] * 7])) == ["last_hidden_state", "pooler_output"]


def test_an_interrupt_is_quiet_and_keeps_the_old_file(kiln):
    with open("slow.py", "w") as script, open("m.vmfb", "w") as old:
        script.write(
            "import time\ndef build():\n    print('started', flush=True)\n    time.sleep(60)"
        )
        old.write("old")
    command = [sys.executable, "-m", "torchkiln", "compile", "slow.py:build", "-o", "m.vmfb"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "started\n"
        process.terminate()
        assert (process.stderr.read().strip(), process.wait()) == ("", 130)
    assert os.path.getsize("m.vmfb") == 3


@pytest.mark.parametrize(
    ("arguments", "absent"), [(["--help"], "numpy"), (["opt", "--list"], "torch")]
)
def test_light_commands_stay_light(arguments, absent):
    script = (
        f"import sys; from torchkiln.cli import main; main({arguments}); sys.exit('{absent}' in "
        "sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_misspellings_get_suggestions(kiln):
    assert "--portable" in kiln("compile", "m.pt2", "-o", "m.vmfb", "--portabel", status=2)
    assert "inspect" in kiln("inspcet", status=2)
