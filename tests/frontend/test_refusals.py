import inspect
import time

import pytest
import torch
from support.helpers import build
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.dialect import scalar
from torchkiln.passes.torch_to_kiln import elementwise


def line_of(function, offset=1):
    return f"test_refusals.py:{inspect.getsourcelines(function)[1] + offset}"


def test_every_unsupported_op_is_named_at_once():
    def model(x):
        y = torch.linalg.eigvalsh(x) + torch.linalg.eigvalsh(x * 2)
        z = torch.special.zeta(y, 2.0)
        return z, torch.rand_like(x), torch.special.bessel_y0(x)

    with pytest.raises(torchkiln.KilnError) as caught:
        build(model, torch.randn(3, 3))
    message = str(caught.value)
    assert f"aten._linalg_eigh ×2 at {line_of(model)}" in message
    assert f"zeta ×1 at {line_of(model, 2)}" in message
    assert "random numbers" in message
    assert "bessel_y0" in message
    assert len(message.splitlines()) == 6


def test_a_custom_object_is_refused_by_name():
    class Settings:
        pass

    with pytest.raises(torchkiln.KilnError, match=r"args\[1\] is a Settings"):
        build(lambda x, settings: x, torch.ones(1), Settings())


def test_a_branch_on_values_names_its_line():
    def model(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(torchkiln.KilnError, match=line_of(model)):
        build(model, torch.ones(2))


def pins_its_size(x):
    y = x.relu()
    return y + torch.ones(4)


@pytest.mark.parametrize("size", [Dim("n"), Dim.DYNAMIC])
def test_a_frozen_size_names_its_line(size):
    with pytest.raises(torchkiln.KilnError, match=line_of(pins_its_size, 2)):
        build(pins_its_size, torch.ones(4), dynamic=({0: size},))


def test_a_size_that_auto_froze_is_static():
    module = build(pins_its_size, torch.ones(4), dynamic=({0: Dim.AUTO},))
    assert module.info["inputs"][0]["shape"] == [4]
    with pytest.raises(torchkiln.KilnError, match="has shape 5; expected 4"):
        module(torch.ones(5))


@pytest.mark.parametrize("saved", [False, True])
def test_a_branch_on_a_size_becomes_a_rule(saved, tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.size(0) % 2 == 0 else x - 1

    program = torch.export.export(Branching(), (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},))
    if saved:
        torch.export.save(program, tmp_path / "m.pt2")
        program = torch.export.load(tmp_path / "m.pt2")
    module = torchkiln.compile(program)
    assert module(torch.ones(6)).sum() == 12
    with pytest.raises(torchkiln.KilnError, match=r"x.shape\[0\] is 7"):
        module(torch.ones(7))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((lambda x: x, ()), {}, "cannot compile a function"),
        ((nn.ReLU(), torch.ones(1)), {}, "as a tuple"),
        ((nn.ReLU(), (torch.ones(1),)), {"target": "cdua"}, "unknown target"),
        ((nn.ReLU(), (torch.ones(1),)), {"cpu": "x86-64-v9"}, "Did you mean"),
        ((nn.Linear(2, 2), (torch.ones(3),)), {}, "fails on the example inputs"),
        ((nn.Dropout(), (torch.ones(3),)), {}, r"model.eval\(\)"),
    ],
)
def test_bad_requests(arguments, options, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        torchkiln.compile(*arguments, **options)


def test_a_stage_that_runs_away_is_stopped():
    def model(x):
        while True:
            time.sleep(0.01)

    with pytest.raises(torchkiln.KilnError, match=r"'export' ran past the limit of 0\.5 s"):
        build(model, torch.ones(1), time_limit=0.5)


def test_verification_catches_a_fault_that_only_other_sizes_show(monkeypatch):
    def faulty(result, value):
        return elementwise.build.compute(
            result.shape, value + scalar.size(result.shape[0] - 4).to(value.dtype)
        )

    monkeypatch.setattr(elementwise, "store", faulty)
    with pytest.raises(torchkiln.KilnError, match="differs from eager"):
        build(torch.relu, torch.ones(4), dynamic=({0: Dim("n")},), verify=True)
