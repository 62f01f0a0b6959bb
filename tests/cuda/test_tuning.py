"""Tuning on a card, and compiling for the one that is here."""

import json

import torch
from support import standin
from support.helpers import build
from support.tuning import tune_briefly
from torch import nn

from torchkiln.common.options import Options
from torchkiln.tuning.hardware import for_local_card


def test_the_card_that_is_here_is_the_default():
    assert build(torch.relu, torch.ones(3), target="cuda").info["hardware"]["arch"] == "sm_89"
    hopper = for_local_card(Options("cuda"), 1)
    assert (hopper.arch, hopper.gpu.multiprocessors) == ("sm_90a", 108)
    assert for_local_card(Options("cuda", arch="sm_80"), 1).arch == "sm_80"


def test_kernels_are_timed_by_events_and_stored_under_the_cards_name(tmp_path, monkeypatch):
    times = tune_briefly(
        monkeypatch,
        nn.Linear(70, 90),
        torch.randn(40, 70),
        target="cuda",
        schedules=tmp_path / "s.json",
    )
    assert all(0 < x < 1e3 for x in times)
    assert standin.report()["counts"]["cuGraphAddEventRecordNode"]
    (section,) = json.loads((tmp_path / "s.json").read_text())["hardware"]
    assert (section["device"], section["card"]) == ("cuda sm_89", "CUDA stand-in")
