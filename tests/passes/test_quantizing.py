"""`quantize` and `calibration`, as a user meets them."""

import re
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from support.helpers import Function, build, check
from support.machines import kernels_of
from support.quantization import Blocks
from torch import nn
from torchao import quantization as ao
from torchao.quantization.granularity import PerGroup

import torchkiln
from torchkiln.cli import main
from torchkiln.common.options import Options
from torchkiln.driver.explain import explain
from torchkiln.frontend.sources.source import Source

SCRIPT = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 10))
    return model, (torch.randn(2, 64),)
"""


def image_bytes(module):
    return module._engine.archive.image.size


def test_tensors_stay_in_8_bits_between_layers(tmp_path):
    x = torch.randn(1, 3, 40, 40)
    options = {"quantize": "int8", "calibration": [x], "cpu": "x86-64-v3-vnni", "dump_ir": tmp_path}
    module = build(Blocks().eval(), x, **options)
    assert module.info["quantization"]["layers"] == {"int8": 6, "int8-weights": 1}
    assert kernels_of(module).count("quantize") == 1
    assert "pointwise_depthwise_int8" in kernels_of(module)
    results = [x for x in (tmp_path / "4-fuse.mlir").read_text().splitlines() if "fill = " in x]
    assert sum("-> !torch.vtensor<[1,10,10,32],ui8>" in line for line in results) == 2


def test_the_command_calibrates_on_files_and_reports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "net.py").write_text(SCRIPT)
    (tmp_path / "data").mkdir()
    rows = np.random.default_rng(0).normal(size=(3, 20, 64))
    np.savez("data/a.npz", input=rows[0])
    with open("data/B.NPZ", "wb") as file:
        np.savez(file, rows[1])
    np.save("c.npy", rows[2, :2])
    command = ["compile", "net.py:build", "-o", "m.vmfb", "--quantize", "int8", "--calibration"]
    assert main([*command, "data", "--calibration", "c.npy"]) == 0
    said = capsys.readouterr().out
    assert "quantized ops against their own arithmetic in f64" in said
    assert "Weights: 0.6 MB before, 0.2 MB after. Layers: 2 in int8." in said
    assert re.search(r"output, on 21 calibration batches: .*, cosine (0\.999|1\.000)", said)
    assert torchkiln.load("m.vmfb").info["quantization"]["outputs"]["output"]["top1"] > 0.9
    assert main(["check", "m.vmfb"]) == 0
    assert main([*command, "missing.npz"]) == 1
    assert "missing.npz is neither a file nor a folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8-weights", "calibration": []}, "is for the quantization int8"),
        ({"quantize": "int8", "calibration": torch.ones(2, 32)}, "iterable of batches"),
        ({"quantize": "int8", "calibration": iter([])}, "holds no batches"),
        ({"quantize": "int8", "calibration": [torch.ones(2, 32), torch.ones(2, 5)]}, "batch 2: "),
        ({"quantize": "int3"}, "Choose from int8, "),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        build(nn.Linear(32, 32), torch.ones(2, 32), **options)


def test_memory_does_not_grow_with_the_batches():
    peaks = []

    def batches():
        for number in range(500):
            if number == 300:
                tracemalloc.start()
            yield {"input": np.full((256, 32), number, np.float32)}
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    build(nn.Linear(32, 32), torch.ones(256, 32), quantize="int8", calibration=batches())
    assert peaks[0] < 20 * 256 * 32 * 4


def test_explain_says_which_layers_stay_in_floats_and_why():
    spiky = Function(lambda x: x**15)  # Its few large values leave no steps for the rest.
    model = nn.Sequential(spiky, nn.Conv1d(32, 32, 3, groups=32), nn.ReLU(), nn.Conv1d(32, 8, 2))
    x = torch.randn(1, 32, 40000) / 4
    sources, options = {"main": Source(model.eval(), (x,))}, Options(quantize="int8")
    model[1].bias.data[:] = 0
    for batches, reason in ((None, "needs calibration"), ([x], "rounding would change its result")):
        misses = [x["message"] for x in explain(sources, options, None, batches)["near_misses"]]
        assert len(misses) == 2
        assert "not computed in int8" in misses[0]
        assert reason in misses[0]
        assert "faster in floats" in misses[1]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(4000, 128), nn.Linear(128, 128)

    def forward(self, ids):
        return self.mix(self.table(ids)) @ self.table.weight.T


@pytest.mark.parametrize("scheme", ["int8", "int8-weights", "int4-weights"])
def test_a_tied_embedding_is_stored_once_in_8_bits(scheme):
    limit = 0.2 if scheme == "int4-weights" else 0.03
    module = check(Tied(), torch.tensor([0, 3999, 77]), quantize=scheme, tolerance=limit)
    assert image_bytes(module) < 1.2 * 4000 * 128
    assert scheme in module.info["quantization"]["layers"]


def test_convolutions_get_8_bit_weights_and_keep_winograd():
    model = nn.Conv2d(128, 128, 3)
    module = check(model, torch.randn(1, 128, 30, 30), quantize="int8-weights", tolerance=0.02)
    assert image_bytes(module) < 0.35 * model.weight.nbytes
    assert any("winograd" in name for name in kernels_of(module))


def test_a_row_that_is_not_finite_stays_so():
    x = torch.randn(4, 64)
    x[1, 5], x[2, 9], x[3] = torch.nan, torch.inf, 0
    for scheme in ("int8", "int4-weights"):
        module = build(nn.Sequential(nn.Linear(64, 64), nn.Softmax(-1)), x, quantize=scheme)
        assert module(x).isfinite().all(1).tolist() == [True, False, False, True]


def test_a_model_from_torchao_keeps_its_encoding():
    asymmetric = ao.IntxWeightOnlyConfig(torch.int4, PerGroup(64), ao.MappingType.ASYMMETRIC)
    configs = [ao.Int8WeightOnlyConfig(), ao.Int8WeightOnlyConfig(granularity=PerGroup(16))]
    configs += [ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32)), asymmetric]
    model = nn.Sequential(nn.Embedding(512, 512), *(nn.Linear(512, 512) for _ in configs))
    for layer, config in zip(model, [asymmetric, *configs]):
        ao.quantize_(layer, config, lambda *_: True)
    for rows in (1, 9):
        # Bytes for each weight, with their scales.
        assert (
            image_bytes(check(model, torch.arange(rows)))
            < (1.2 + 1 + 1.3 + 0.7 + 0.8 + 0.4) * 512**2
        )
