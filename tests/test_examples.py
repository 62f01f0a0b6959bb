import re
import runpy
from pathlib import Path

import pytest
import torch
from support.helpers import build
from support.libraries import ARM_COMPILER, compile_c, on_arm, run
from torch import nn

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


@pytest.mark.parametrize("architecture", ["host", "arm"])
def test_the_c_program_classifies_an_image(architecture, tmp_path):
    if not Path("/usr/include/stb").exists():
        pytest.skip("it needs Debian's libstb-dev")
    layers = nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    model, is_arm = nn.Sequential(*layers, nn.Linear(64, 10)).eval(), architecture == "arm"
    module = build(model, torch.ones(1, 3, 224, 224), cpu="armv8-a" if is_arm else "host")
    module.save(tmp_path / "resnet.so")
    # At this size the program only crops.
    image = torch.randint(256, (256, 300, 3), dtype=torch.uint8) // torch.tensor([1, 2, 5]).byte()
    (tmp_path / "photo.ppm").write_bytes(b"P6 300 256 255\n" + image.numpy().tobytes())
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = ((image[16:240, 38:262] / 255 - mean) / deviation).permute(2, 0, 1)
    flags = "resnet.so", "-lm", "-idirafter", "/usr/include"
    compiler, emulator = (ARM_COMPILER, on_arm()) if is_arm else ("gcc", ())
    program = compile_c(ROOT / "examples/c/classify.c", tmp_path, *flags, compiler=compiler)
    found = re.findall(r"class (\d+): (\S+)", run(*emulator, program, tmp_path / "photo.ppm"))
    best = model(pixels[None])[0].topk(5)
    assert [int(x) for x, _ in found] == best.indices.tolist()
    assert [float(x) for _, x in found] == pytest.approx(best.values.tolist(), abs=1e-3)
