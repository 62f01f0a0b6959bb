"""Libraries: from C, from Python and as files."""

import gc
import os
import pickle
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import build
from support.libraries import as_library, assert_same_bits, call_from_c, compile_c, run
from torch import nn

import torchkiln
from torchkiln import KilnError
from torchkiln.cli import main
from torchkiln.common.errors import MismatchError
from torchkiln.native import host_program
from torchkiln.runtime.native.abi import prefix_for

PROMISES = re.findall(r"CHECK\((\w+)\),", Path(__file__).with_name("promises.c").read_text())
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def promises(net):
    folder, layer = net[0], nn.Linear(512, 2, bias=False)
    layer.weight.data = torch.arange(1024.0).reshape(2, 512)
    level = torchkiln.load(folder / "net.so").info["level"]
    build(layer, torch.ones(1, 512), cpu=level, weights="other.safetensors").save(
        folder / "other.so"
    )
    return compile_c(
        Path(__file__).with_name("promises.c"), folder, "net.so", "other.so", "-pthread"
    )


def test_what_it_promises_a_c_caller(promises):
    assert len(PROMISES) > 10
    assert run(promises, *PROMISES).split() == PROMISES


def test_the_same_under_valgrind(promises):
    # A forked child cannot free the stacks of its parent's threads.
    names = [x for x in PROMISES if x not in ("forked", "idle")]
    checks = "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"
    ours = "--soname-synonyms=somalloc=nouserintercepts", "--fair-sched=yes"
    assert run("valgrind", "-q", *checks, *ours, promises, *names).split() == names


def test_c_gets_the_bits_that_python_does(net):
    folder, inputs = net
    expected = torchkiln.load(folder / "net.vmfb")(*inputs)
    assert_same_bits(call_from_c(folder / "net.so", inputs), expected)


def test_it_holds_the_model_and_little_else(net):
    library, described = net[0] / "net.so", torchkiln.load(net[0] / "net.vmfb")._engine.archive
    assert re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library)) == ["libc.so.6"]
    symbols = run("nm", "-D", "--defined-only", library).split()[2::3]
    assert {"net_open", "net_main", "net_log", "net_reset", "net_close"} < set(symbols)
    assert all(x.startswith("net_") for x in symbols)
    assert library.stat().st_size < described.image.size + 40_000
    flags = re.findall(r"(?:LOAD|GNU_STACK)(?: +0x\w+){5} (...)", run("readelf", "-lW", library))
    assert len(flags) == 5 and "RWE" not in flags


def test_python_calls_it_as_any_module(net, tmp_path):
    folder, inputs = net
    plain, library = torchkiln.load(folder / "net.vmfb"), torchkiln.load(folder / "net.so")
    assert library.info["verification"]["status"] == "verified"
    assert library.info["inputs"] == plain.info["inputs"]
    calls = [(np.arange(n) % 20, inputs[1] * n, np.array(n % 4)) for n in range(1, 13)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(library, *zip(*calls)))
    row = np.array([1, 2], np.float32)
    assert library["log"](row, [0]) == 14 and row.tolist() == [2, 4]
    copy = pickle.loads(pickle.dumps(library))
    assert (copy["log"](row.copy(), [1]), library.new_state()["log"](row, [1])) == (21, 17)
    with pytest.raises(KilnError, match="out of range"):
        library([99], *inputs[1:])
    library.save(tmp_path / "copy.so")
    assert "net_main(" in (tmp_path / "copy.h").read_text()
    # Results outlive later calls, and the module too.
    del library, copy
    gc.collect()
    for call, found in zip(calls, results):
        assert_same_bits(found, plain(*call))


def test_results_that_are_let_go_serve_again(net):
    library = torchkiln.load(net[0] / "net.so")
    assert len({library(*net[1])[2].ctypes.data for _ in range(20)}) <= 2


def test_a_signal_ends_a_loop(net):
    library, (ids, image, _) = torchkiln.load(net[0] / "net.so"), net[1]
    library(ids, image, 1)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            library(ids, image, 1 << 60)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert library(ids, image, 1)[1].tolist() == [6, 9, 12]


def test_a_weights_file_is_found_and_checked(net, tmp_path):
    for name in ("net.so", "net.h"):
        (tmp_path / name).symlink_to(net[0] / name)
    call_from_c(tmp_path / "net.so", net[1])
    content = bytearray((net[0] / "net.safetensors").read_bytes())
    flipped = content[:-70] + bytes([content[-70] ^ 128]) + content[-69:]
    for damaged in (flipped, content[:-64], content + b" "):
        (tmp_path / "net.safetensors").write_bytes(damaged)
        with pytest.raises(AssertionError, match=r"net.safetensors is damaged"):
            call_from_c(tmp_path / "net.so", net[1])
    (tmp_path / "net.safetensors").unlink()
    (tmp_path / "net.so").unlink()
    shutil.copy(net[0] / "net.so", tmp_path)
    with pytest.raises(AssertionError, match=r"cannot read the weights file net.safetensors"):
        call_from_c(tmp_path / "net.so", net[1])


class Hostile(nn.Module):
    def forward(self, x):
        return {"*/ int y; /*": x["a*/\n#error ??/\\"] + 1}


def test_names_stay_text(tmp_path):
    inputs = {"a*/\n#error ??/\\": torch.ones(3)}
    others = {name: (nn.ReLU(), (torch.ones(2),)) for name in ("open", "Close")}
    module = torchkiln.compile(Hostile(), (inputs,), entry_points=others)
    module.save(tmp_path / "2 Rés-Net.SO")
    (tmp_path / "use.c").write_text(
        '#include "2 Rés-Net.h"\nint y;\n'
        "int main(void) { return !model_2_Res_Net_open_2(0, 0, 0); }"
    )
    for compiler, standard in (("gcc", "-std=c99"), ("g++", "-std=c++11")):
        flags = standard, "-pedantic", "./2 Rés-Net.SO"
        run(compile_c("use.c", tmp_path, *flags, compiler=compiler), cwd=tmp_path)
    library = torchkiln.load(tmp_path / "2 Rés-Net.SO")
    assert library(inputs)["*/ int y; /*"].tolist() == [2, 2, 2]
    assert library["open"]([-1.0, 1.0]).tolist() == [0, 1]
    names = ("int.so", "libnet.so.1", "模型.so", "-.so", "kiln_tensor.so")
    assert list(map(prefix_for, names)) == [
        "model_int",
        "libnet",
        "u6a21u578b",
        "model",
        "model_kiln_tensor",
    ]


def test_the_command_verifies_the_library_itself(tmp_path, capsys, monkeypatch):
    (tmp_path / "m.py").write_text(
        "import torch\ndef build():\n return torch.nn.Linear(40, 9), (torch.ones(3, 40),)"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["compile", "m.py:build", "-o", "m.so", "--no-samples"]) == 0
    assert main(["inspect", "m.so"]) == 0
    assert main(["bench", "m.so", "--seconds", "0.01"]) == 0
    printed = capsys.readouterr().out
    assert "Wrote m.h" in printed and printed.count("Verified against eager") == 2
    before = Path("m.so").read_bytes()
    monkeypatch.setattr(host_program._Translator, "_stream_cmd_dispatch", lambda *_: None)
    assert main(["compile", "m.py:build", "-o", "m.so"]) == 3
    assert "the library's main differs" in capsys.readouterr().err
    assert Path("m.so").read_bytes() == before
    module = torchkiln.compile(nn.Linear(40, 9), (torch.ones(3, 40),))
    with pytest.raises(MismatchError):
        pickle.loads(pickle.dumps(module)).save("m.so")


def test_refusals(net, tmp_path, capsys):
    module, library = (torchkiln.load(net[0] / f"net.{x}") for x in ("vmfb", "so"))
    for name in ("mine.h", "theirs.so"):
        (tmp_path / name).write_text("int mine;")
    for owner, name, message in (
        (module, "mine.so", r"mine.h: it exists, and is not a header"),
        (module, "theirs.so", "it exists, and is not a compiled module"),
        (module, "m.dll", "libraries are for Linux"),
        (library, "m.vmfb", "a library cannot become"),
        (torchkiln.load(FIXTURES / "v3/static.vmfb"), "m.so", "an earlier release"),
        (build(torch.relu, torch.ones([1] * 17)), "m.so", "17 axes"),
    ):
        with pytest.raises(KilnError, match=message):
            owner.save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["mine.h", "theirs.so"]
    assert main(["compile", "absent.py:build", "-o", f"{tmp_path}/m.so", "--target", "cuda"]) == 1
    assert "cannot have the target cuda" in capsys.readouterr().err
    subprocess.run(["strip", net[0] / "net.so", "-o", tmp_path / "bare.so"], check=True)
    with pytest.raises(KilnError, match="stripped"):
        torchkiln.load(tmp_path / "bare.so")


def test_irees_own_kernels_constants_and_fills():
    mask, halves = torch.rand(300) > 0.5, torch.randn(7).bfloat16()

    def model(x):
        filled = [torch.full((70_001,), 3, dtype=t) for t in (torch.int8, torch.half, torch.long)]
        return (x @ x.T).softmax(-1), x * mask, x[:, :7] + halves, torch.cat([x, x]), *filled

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    module = build(model, torch.randn(9, 300), dynamic=shapes, portable=True)
    library = as_library(module)
    for x in (np.random.default_rng(0).random((n, 300), np.float32) for n in (2, 400)):
        assert_same_bits(library(x), module(x))
