"""Found sizes, control flow, recurrent layers, signals and detection, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.catalog import FAMILIES, check_family
from support.helpers import assert_matches, build, check
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim

import torchkiln


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_eager(family):
    check_family(family, {"verify_each": True, "library": True})


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_under_the_other_schedules(family):
    check_family(family, "avx2", "neon", "portable")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.table = nn.GRU(9, 6), nn.Embedding(5, 4, max_norm=1)

    def forward(self, x):
        y = self.gru(torch.fft.rfft(x).abs())[0]
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return y[x[:, 0] > 0], self.table((x[0] > 0).long())


def test_it_verifies_and_is_saved(tmp_path):
    model, x = Everything().eval(), torch.randn(7, 16)
    module = torchkiln.compile(model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert module.info["verification"]["status"] == "verified"
    module.save(tmp_path / "m.vmfb")
    assert_matches(torchkiln.load(tmp_path / "m.vmfb"), model, -torch.rand(30, 16))


def test_what_eager_refuses_fails_the_call():
    def model(x, offsets):
        picked = x[x > 0]
        return picked.max(), picked.squeeze(), F.embedding_bag(offsets * 0, x[None], offsets)

    good = torch.tensor([1.0, 2, -1]), torch.tensor([0, 1])
    module = check(model, *good)
    for x, offsets, message in (
        ([-1.0, -1, -1], [0, 1], r"test_families.py:\d+"),
        ([1.0, -1, -1], [0, 1], "squeeze at test_families.py"),
        ([1.0, 1, 1], [1, 1], "must start at 0"),
    ):
        with pytest.raises(torchkiln.KilnError, match=message):
            module(torch.tensor(x), torch.tensor(offsets))
    assert_matches(module, model, *good)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.fft.fft, "view_as_real"),
        (lambda x: x.view(torch.complex64).imag, "aten.view.dtype"),
        (lambda x: torch.fft.fft(x).atan().real, r"aten.atan ×1 at test_families.py"),
        (lambda x: torch.fft.fft(x, dim=0).real, "as dynamic as asked at test_families.py"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        build(model, torch.randn(4, 4), dynamic=({0: Dim.DYNAMIC},))


def test_a_long_sequence_takes_no_more_kernels_than_a_short_one():
    model = nn.LSTM(8, 160).eval()
    counts = {check(model, torch.randn(n, 2, 8)).info["dispatches"] for n in (50, 3000)}
    assert len(counts) == 1


def test_a_scan_writes_each_row_once():
    def model(x):
        return scan(lambda total, row: (total + row, total * 1), torch.zeros(4096), x)

    # Copying all rows at each turn would move 250 GB.
    check(model, torch.randn(4000, 4096).round())


def test_a_packed_sequence_is_refused():
    class Packing(nn.LSTM):
        def forward(self, x):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, [5, 3]))[1]

    with pytest.raises(torchkiln.KilnError, match=r"packed sequence at test_families.py"):
        build(Packing(3, 4), torch.randn(5, 2, 3))


def test_quantizing_leaves_a_transform_exact():
    check(lambda x: torch.fft.rfft(x).abs(), torch.randn(9, 2304), quantize="int8-weights")
