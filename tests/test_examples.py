import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def printed_by(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.slow
def test_super_resolution_beats_bilinear(capsys):
    scores = re.findall(
        r"([\d.]+) dB, bilinear ([\d.]+)", printed_by("super_resolution.py", capsys)
    )
    assert len(scores) == 2
    assert all(float(ours) > float(bilinear) for ours, bilinear in scores)


def test_nearest_neighbours_finds_every_origin(capsys):
    assert "500 of 500" in printed_by("nearest_neighbours.py", capsys)


def test_the_compiled_loss_falls_as_eagers_does(capsys):
    pairs = re.findall(r"loss ([\d.]+), eager ([\d.]+)", printed_by("training_step.py", capsys))
    losses = [(float(ours), float(eager)) for ours, eager in pairs]
    assert losses[-1][0] < losses[0][0] / 5
    assert all(abs(ours - eager) < 1e-4 for ours, eager in losses)
