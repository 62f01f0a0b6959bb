"""Property tests that draw many cases and their schedules, and compile several to a module."""

import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.arm import LEVELS, emulated
from support.helpers import Function, assert_close
from support.libraries import as_library
from support.machines import MACHINES, kernels_of, on_device, source_of
from support.pickers import InTurn, drawing
from torchkiln.common.options import Options
from torchkiln.driver.trace import trace
from torchkiln.pipeline.iree_backend import IreeBackend

DRAWS = max(30, int(os.environ.get("KILN_TEST_EXAMPLES", 0)))
CASES_IN_A_MODULE = 10
EVERY_MACHINE = ("avx2", "avx512", "neon", "portable")


@dataclass
class Case:
    """`dynamic` lists each input's dynamic axes, and `other` is inputs of other sizes."""

    model: object
    args: tuple
    dynamic: object = None
    other: object = None
    compare: object = assert_close
    further: tuple = ()  # Yet other inputs.
    drawn: object = None  # What a failure says of it.


class Together(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        models = (
            x.model if isinstance(x.model, torch.nn.Module) else Function(x.model) for x in cases
        )
        self.models = torch.nn.ModuleList(models)

    def forward(self, *groups):
        return [model(*inputs) for model, inputs in zip(self.models, groups)]


def check_together(cases, machines, kernel=None, rewrite=None, seed=None):
    """With a `seed`, each op's schedule is drawn too. A machine may ask for a `library` as well."""
    model, examples = (
        Together(cases).eval(),
        [tuple(x.clone() for x in case.args) for case in cases],
    )
    axes = [
        (tensor, own)
        for case, inputs in zip(cases, examples)
        for tensor, own in zip(inputs, case.dynamic or ())
    ]
    traced = trace({"main": source_of(model, tuple(examples), axes)})
    calls = [examples, [tuple(case.other or case.args) for case in cases]]
    for turn in range(max(len(case.further) for case in cases)):
        calls.append([(*case.further[turn:], case.args)[0] for case in cases])
    with torch.no_grad():
        expected = [model(*inputs) for inputs in calls]
    modules = []
    for machine in machines() if callable(machines) else machines:
        picker = None if seed is None else drawing(f"{seed} {machine}", kernel)
        chosen = MACHINES[machine] if isinstance(machine, str) else machine
        options = Options(
            **{"picker": picker, **{x: chosen[x] for x in chosen.keys() - {"device", "library"}}}
        )
        module = on_device(IreeBackend(options).build(traced), chosen.get("device"))
        assert not rewrite or module.info["rewrites"][rewrite] == len(cases)
        assert not kernel or machine == "portable" or kernel in kernels_of(module)
        modules.append(module)
        if chosen.get("library"):
            library = as_library(module)
            for inputs in calls:
                torch.testing.assert_close(
                    library(*inputs), module(*inputs), rtol=0, atol=0, equal_nan=True
                )
        module = emulated(module) if options.cpu in LEVELS else module
        for inputs, results in zip(calls, expected):
            for case, own, ours, theirs in zip(cases, inputs, module(*inputs), results):
                try:
                    case.compare(ours, theirs)
                except AssertionError as error:
                    error.add_note(f"{machine}: {case.drawn}, at {[x.shape for x in own]}")
                    raise
    return modules


def drawn(*strategies, machines=EVERY_MACHINE, kernel=None, rewrite=None):
    """Makes a test of a function from drawn values to a `Case`.

    Each module must hold `kernel`, and the pass `rewrite` must apply once to each case.
    """

    def decorate(make):
        @pytest.mark.drawn
        def test():
            cases = []

            @settings(max_examples=DRAWS)
            @given(st.tuples(*strategies))
            def collect(values):
                cases.append(make(*values))
                cases[-1].drawn = repr(values)

            collect()
            for start in range(0, len(cases), CASES_IN_A_MODULE):
                some, seed = cases[start : start + CASES_IN_A_MODULE], f"{make.__name__} {start}"
                check_together(some, machines, kernel, rewrite, seed)

        return test

    return decorate


def check_every_schedule(family, make_case, **options):
    """Compiles copies of one case until each schedule that `family` lists for it has been run."""
    picker = InTurn(family)
    check_together([make_case()], [options | {"picker": picker}])
    assert len(picker.listed) > 1
    check_together([make_case() for _ in picker.listed[1:]], [options | {"picker": picker}])
    assert set(picker.picked) == set(picker.listed)
