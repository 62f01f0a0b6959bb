"""Several CPU levels in one file."""

import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import assert_matches, build
from support.libraries import ARM_COMPILER, assert_same_bits, call_from_c, on_arm
from torch import nn

import torchkiln
from torchkiln.cli import main
from torchkiln.common.cpus import host_architecture, host_features, level_names
from torchkiln.lowering.cpu.gemm.packing import Packing
from torchkiln.runtime.format import levels
from torchkiln.verify.samples import replay

pytestmark = pytest.mark.skipif(host_architecture() != "x86_64", reason="it names x86-64's levels")


class Layers(nn.Module):
    """Each kind of packed weight, at sizes that fill no panel."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 70, 3), nn.Conv2d(70, 130, 3, padding=1)
        self.grouped, self.table = nn.Conv2d(130, 36, 1, groups=2), nn.Embedding(3001, 288)
        self.gate, self.up = nn.Linear(288, 999), nn.Linear(288, 999)
        self.head = nn.Linear(288, 3001, bias=False)
        self.head.weight = self.table.weight

    def forward(self, image, ids):
        x = self.table(ids)
        features = self.grouped(self.conv(self.stem(image).relu()).relu())
        return features, self.gate(x).relu() * self.up(x), self.head(x)


def example():
    return torch.randn(1, 3, 14, 14), torch.tensor([0, 7, 3000])


@pytest.fixture
def without_avx(monkeypatch):
    def hide():
        older = {x for x in host_features() if not x.startswith("AVX")}
        monkeypatch.setattr(levels, "host_features", lambda: older)

    return hide


def test_each_machine_takes_its_best(tmp_path, without_avx, capsys):
    model, inputs, file = Layers().eval(), example(), tmp_path / "m.vmfb"
    module = torchkiln.compile(model, inputs, cpu=" X86-64-v3, x86-64-v2,")
    module.save(file)
    module.save(tmp_path / "m.so")
    weights = sum(x.nbytes for x in model.parameters())
    assert max(x.stat().st_size for x in tmp_path.iterdir()) < 1.08 * weights
    assert module.info["levels"] == {"x86-64-v2": "verified", "x86-64-v3": "verified"}
    assert main(["inspect", str(file)]) == 0
    assert "x86-64-v2, x86-64-v3. This machine takes x86-64-v3." in capsys.readouterr().out
    assert main(["bench", str(file), "--seconds", "0.01", "--profile"]) == 0
    assert "winograd" in capsys.readouterr().out
    arrays, newer = [x.numpy() for x in inputs], pickle.loads(pickle.dumps(module))
    assert_matches(newer, model, *inputs)
    assert all(x.passed for x in replay(newer))
    assert_same_bits(call_from_c(tmp_path / "m.so", arrays), newer(*arrays))
    without_avx()
    older = torchkiln.load(file)
    assert older.info["level"] == "x86-64-v2"
    assert_matches(older, model, *inputs)
    assert (older(*arrays)[0] != newer(*arrays)[0]).any()  # It has no fused multiply-add.
    emulated = call_from_c(tmp_path / "m.so", arrays, ("qemu-x86_64", "-cpu", "Nehalem"))
    assert_same_bits(emulated, older(*arrays))
    with pytest.raises(AssertionError, match="needs a CPU of the level x86-64-v2"):
        call_from_c(tmp_path / "m.so", arrays, ("qemu-x86_64", "-cpu", "core2duo"))


@pytest.mark.parametrize("scheme", ["int8", "int4-weights"])
def test_quantized_weights_are_stored_once(scheme, tmp_path, without_avx):
    model, inputs = Layers().eval(), example()
    options = {"quantize": scheme, "calibration": [inputs] if scheme == "int8" else None}
    single = build(model, *inputs, cpu="x86-64-v3", weights="a", **options)
    build(model, *inputs, cpu="x86-64,x86-64-v3", weights="w", **options).save(tmp_path / "m.vmfb")
    arrays, both = [x.numpy() for x in inputs], torchkiln.load(tmp_path / "m.vmfb")
    assert both.info["weights"]["size"] <= single.info["weights"]["size"]
    assert both._engine.level.image.size < single._engine.level.image.size + 40_000
    assert_same_bits(both(*arrays), expected := single(*arrays))
    without_avx()
    for ours, theirs in zip(torchkiln.load(tmp_path / "m.vmfb")(*arrays), expected):
        assert np.abs(ours - theirs).max() < 0.02 * np.abs(theirs).max()


def test_arm_levels(tmp_path, capsys):
    model, x = nn.Sequential(nn.Linear(72, 50)).eval(), torch.randn(9, 72)
    options = {"quantize": "int8", "calibration": [(x,)]}
    module = torchkiln.compile(model, (x,), cpu="armv8.6-a-i8mm,armv8-a", **options)
    module.save(tmp_path / "m.so")
    assert main(["inspect", str(tmp_path / "m.so")]) == 0
    assert re.search(r"takes none of them(?s:.*)Unverified", capsys.readouterr().out)
    old, new = (
        call_from_c(tmp_path / "m.so", [x.numpy()], on_arm(cpu), ARM_COMPILER)
        for cpu in ("cortex-a53", "max")
    )
    assert_same_bits(old, new)
    assert np.abs(new[0] - model(x).detach().numpy()).max() < 0.05


def test_bad_lists():
    assert level_names("x86-64-v4,x86-64-v3,x86-64-v4") == ["x86-64-v3", "x86-64-v4"]
    for options, message in (
        ({"cpu": "x86-64-v3,armv8-a"}, "different architectures"),
        ({"cpu": "x86-64-v3,x86-64-v5"}, "unknown CPU level 'x86-64-v5'"),
        ({"cpu": "x86-64,x86-64-v3", "tune": 1}, "--tune times one CPU level"),
    ):
        with pytest.raises(torchkiln.KilnError, match=message):
            build(torch.relu, torch.ones(2), **options)


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 11), st.integers(1, 19)),
    packing=st.builds(
        Packing,
        columns=st.sampled_from([4, 8]),
        parts=st.integers(1, 2),
        groups=st.sampled_from([None, 1, 2]),
        count=st.sampled_from([1, 2, 4]),
        multiple=st.integers(1, 2),
        planar=st.booleans(),
        keeps_elements=st.just(True),
    ),
)
def test_each_weight_has_its_place(sizes, packing):
    (leading, depth, length), groups = sizes, packing.groups or 1
    matrix = 1 + np.arange(leading * depth * groups * packing.parts * length, dtype=np.int16)
    packed, each = (
        packing.apply(matrix.reshape(leading, depth, -1)),
        packing.columns // packing.parts,
    )
    taps = leading if packing.groups else 1
    places = np.ndindex(leading, depth, groups, packing.parts, length)
    for value, (first, k, group, part, n) in zip(matrix, places):
        (outer, tap), step = (group, first) if packing.groups else (first, 0), k // packing.count
        row = step * taps + tap if packing.planar else tap * (packed.shape[2] // taps) + step
        assert packed[outer, n // each, row, part * each + n % each, k % packing.count] == value
    assert np.count_nonzero(packed) == matrix.size
