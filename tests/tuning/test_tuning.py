"""`--tune` and `--schedules`. Where a test depends on times, it supplies them."""

import json
import math
from collections import UserList
from dataclasses import replace

import pytest
import torch
from support.gpus import require_vulkan
from support.helpers import build, check
from support.metal import standing_in
from support.tuning import tune_briefly
from torch import nn

from torchkiln import KilnError
from torchkiln.cli import main
from torchkiln.common.cpus import find_level
from torchkiln.common.schedules import Candidate
from torchkiln.lowering.cpu.conv.windows import WindowSchedule
from torchkiln.lowering.cpu.gemm.matmul import CpuMatmul
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.tuning import measurement, tuner
from torchkiln.tuning.search import OpSearch, costly

MODEL, X = nn.Linear(70, 90), torch.randn(40, 70)
SCRIPT = "import torch\ndef build():\n    return torch.nn.Linear(70, 90), (torch.randn(40, 70),)\n"


@pytest.fixture
def emitted(monkeypatch):
    """The matmul's schedule in each build."""
    schedules, real = UserList(), IreeBackend.build

    def spy(self, *args):
        module = real(self, *args)
        schedules.append(str(self.choices[0].candidate))
        schedules.op = self.choices[0].op
        return module

    monkeypatch.setattr(IreeBackend, "build", spy)
    return schedules


@pytest.fixture
def interrupted(monkeypatch, emitted):
    """Makes every other schedule twice as fast as the default. Ctrl-C comes after 2 rounds."""

    def seconds(self, _latency):
        if len(emitted) == 4:
            raise KeyboardInterrupt
        return [(x, 2 if str(x.candidate) == emitted[0] else 1) for x in self.choices]

    monkeypatch.setattr(measurement.Build, "choice_seconds", seconds)


def entries_in(path):
    (section,) = json.loads(path.read_bytes())["hardware"]
    return section["schedules"]


@pytest.mark.usefixtures("interrupted")
def test_the_winner_is_emitted_stored_and_read_again(tmp_path, monkeypatch, emitted, caplog):
    monkeypatch.setattr(tuner, "speedup", lambda *_: 1.5)
    path = tmp_path / "schedules.json"
    check(MODEL, X, tune=1000, schedules=path)
    default, winner = emitted[:2]
    ((op, stored),) = entries_in(path).items()
    assert op.startswith("kiln.matmul(40x70xf32, 70x90xf32) -> 40x90xf32 #")
    assert stored == winner == emitted[-1] != default

    # As Windows saves it, and for a level that is named, with no machine to time.
    text = path.read_text()
    path.write_text(text.replace("\n", "\r\n"), "utf-16")
    check(MODEL, X, schedules=path, cpu=find_level("host").name)
    assert emitted[-1] == winner

    path.write_text(text.replace("tile=", "tile=9"))
    check(MODEL, X, schedules=path)
    assert emitted[-1] == default
    assert "no longer applies" in caplog.text

    path.write_text(text.replace(find_level("host").name, "another"))
    check(MODEL, X, schedules=path)
    assert emitted[-1] == default
    assert "has no schedules for this CPU" in caplog.text


@pytest.mark.usefixtures("interrupted")
def test_a_winner_is_dropped_unless_whole_calls_gain(tmp_path, monkeypatch, emitted):
    monkeypatch.setattr(tuner, "speedup", lambda *_: 0.99)
    check(MODEL, X, tune=1000, schedules=tmp_path / "schedules.json")
    assert emitted[-1] == emitted[0] != emitted[-2]
    assert not entries_in(tmp_path / "schedules.json")


def test_a_faster_schedule_with_other_results_cannot_win(monkeypatch, emitted, caplog):
    def wrong(self, schedule):
        if emitted:
            self.problem = replace(
                self.problem, op=self.problem.op.but(epilogue=self.problem.op.epilogue * 2)
            )
        return emit(self, schedule)

    emit, real = CpuMatmul.emit, tuner.tune
    monkeypatch.setattr(tuner, "speedup", lambda *_: 1.5)

    def tune(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(CpuMatmul, "emit", wrong)
            return real(*arguments)

    monkeypatch.setattr("torchkiln.driver.compile.tune", tune)
    assert tune_briefly(monkeypatch, MODEL, X) == [math.inf] * 2
    assert emitted[-1] == emitted[0]
    assert "changes the results" in caplog.text


def test_on_vulkan_and_later_without_it(tmp_path, monkeypatch, emitted):
    require_vulkan()
    path = tmp_path / "s.json"
    assert all(
        0 < x < 1e3 for x in tune_briefly(monkeypatch, MODEL, X, target="vulkan", schedules=path)
    )
    stored = json.loads(path.read_text())
    stored["hardware"][0]["schedules"] = {emitted.op: emitted[1]}
    path.write_text(json.dumps(stored))
    build(MODEL, X, target="vulkan", schedules=path)
    assert emitted[-1] == emitted[1] != emitted[0]


def test_on_metal_whole_calls_are_timed(monkeypatch, emitted):
    monkeypatch.setattr(tuner, "speedup", lambda *_: 2)
    with standing_in():
        assert max(tune_briefly(monkeypatch, MODEL, X, target="metal")) < 1
    assert emitted[-1] == emitted[1] != emitted[0]


def test_the_command_with_real_timings(tmp_path, monkeypatch, emitted, capsys):
    monkeypatch.chdir(tmp_path)
    real = tuner._Tuner.run_round
    monkeypatch.setattr(tuner._Tuner, "run_round", lambda self: real(self) and self.rounds < 2)
    (tmp_path / "net.py").write_text(SCRIPT)
    options = ["net.py:build", "--schedules", "s.json"]
    assert main(["compile", *options, "--tune", "500", "-o", "net.vmfb"]) == 0
    assert "Verified" in capsys.readouterr().out
    assert emitted[0] != emitted[1]
    assert main(["explain", *options]) == 0
    assert emitted[-1] in capsys.readouterr().out
    assert main(["compile", *options, "-o", "s.json"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": 0}, "a positive number of seconds"),
        ({"tune": True}, "a positive number of seconds"),
        ({"tune": 5, "portable": True}, "our own kernels"),
        ({"tune": 5, "target": "vulkan", "arch": "coopmat64"}, "cannot time vulkan"),
        (
            {
                "tune": 5,
                "cpu": "x86-64" if find_level("host").architecture == "aarch64" else "armv8-a",
            },
            "cannot time it",
        ),
        ({"schedules": "missing.json"}, "cannot read the schedules"),
        ({"tune": 5, "schedules": "config.json"}, "not a file of schedules"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(KilnError, match=message):
        build(MODEL, X, **options)
    assert (tmp_path / "config.json").read_text() == "{}"


def test_the_search_descends_and_distrusts_one_fast_timing():
    def window(span, rows):
        return Candidate("window", WindowSchedule(span, True, rows))

    def time(candidate):
        is_fluke = candidate == window(4, 1) and candidate not in search.times
        factors = (
            {8: 1, 4: 1.2, 2: 0.8}[candidate.schedule.span],
            {1: 1, 3: 0.9}[candidate.schedule.block_rows],
        )
        return 0.1 if is_fluke else factors[0] * factors[1]

    absorbing = Candidate("pointwise_depthwise", WindowSchedule(8, True))
    candidates = [window(span, rows) for span in (8, 4, 2) for rows in (1, 3)]
    search = OpSearch(candidates[0], [*candidates, absorbing])
    while trial := next(search.trials(), None):
        search.record(trial, time(trial))
    assert search.best == window(2, 3)
    assert absorbing not in search.times
    assert costly({"small": 1, "large": 70, "middling": 25, "tiny": 0.5}) == ["large", "middling"]
