"""A call that is repeated becomes a CUDA graph, if nothing but sizes and addresses decide it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runtime.test_state import Log
from support import standin
from support.helpers import assert_close, assert_matches, build
from torch import nn
from torch.export import Dim

import torchkiln

WARM = 10  # Calls, after which every buffer is allocated and every graph recorded.


class Several(nn.Module):
    """Kernels, fills and copies, and results that share one buffer or are an input."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        y = self.second(self.first(x).relu())
        return y.softmax(1), torch.cat([y, torch.zeros_like(x), x]), x, y > 0


@pytest.fixture(scope="module")
def model():
    return Several().requires_grad_(False)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "m.vmfb"
    standin.library()
    build(model, torch.randn(9, 16), dynamic=({0: Dim("rows")},), target="cuda").save(path)
    return path


def is_replayed(call):
    for _ in range(WARM):
        call()
    assert not standin.report()["refusals"]
    call()
    counts = standin.report()["counts"]
    assert ("cuGraphLaunch" in counts) != ("cuLaunchKernel" in counts)
    return "cuGraphLaunch" in counts


def test_each_size_is_replayed_for_new_values(model, file):
    module = torchkiln.load(file)

    def calls():
        for rows in (5, 6, 40):
            assert_matches(module, model, torch.randn(rows, 16))

    assert is_replayed(calls)


def test_results_that_are_held_stay_as_they_were(model, file):
    module, held = torchkiln.load(file), []

    def call(most_held):
        x = torch.randn(5, 16)
        held.append((x, module(module.to_device(x))))
        for given, results in held:
            assert_close([torch.from_numpy(np.asarray(y)) for y in results], model(given))
        del held[:-most_held]

    assert is_replayed(lambda: call(1))
    for _ in range(WARM):
        call(7)


def test_state_and_checked_indices():
    model = Log()
    module = build(model, torch.ones(3), torch.tensor([0]), target="cuda")
    assert is_replayed(
        lambda: assert_matches(module, model, torch.randn(3), torch.randint(4, (1,)))
    )
    with pytest.raises(torchkiln.KilnError, match="out of"):
        module(torch.ones(3), torch.tensor([4]))


def halved_until_small(x):
    return torch.while_loop(lambda y: y.sum() > 1, lambda y: (y / 2,), (x.abs(),))[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: x[x > 0] * 2,
        halved_until_small,
    ],
    ids=["cond", "mask", "while"],
)
def test_a_call_that_values_steer_is_not_replayed(function):
    module = build(function, torch.randn(8), target="cuda")
    assert not is_replayed(lambda: assert_matches(module, function, torch.ones(8)))
    for x in (-torch.ones(8), torch.zeros(8), 9 * torch.randn(8)):
        assert_matches(module, function, x)


def test_a_flag_that_the_host_reads_is_read_in_each_call():
    def function(flag, x):
        return torch.cond(flag, torch.sin, torch.cos, (x,))

    module = build(function, torch.tensor(True), x := torch.randn(8), target="cuda")
    assert not is_replayed(lambda: assert_matches(module, function, torch.tensor(True), x))
    assert_matches(module, function, torch.tensor(False), x)


def test_a_loop_of_known_length_is_replayed():
    model = nn.GRU(8, 8).requires_grad_(False)
    module = build(model, torch.randn(12, 1, 8), target="cuda")
    assert is_replayed(lambda: assert_matches(module, model, torch.randn(12, 1, 8)))


def test_memory_that_was_given_back_is_not_used(model, file):
    module = torchkiln.load(file)
    x = torch.randn(5, 16)
    resident = module.to_device(x)

    def call():
        assert_close([torch.from_numpy(np.asarray(y)) for y in module(resident)], model(x))

    assert is_replayed(call)
    with (device := module._engine.session().device).in_use():
        device.trim()
    assert is_replayed(call)


def test_a_recording_holds_only_its_own_call(model, file):
    def work(rows):
        module = torchkiln.load(file)
        for _ in range(WARM):
            assert_matches(module, model, torch.randn(rows, 16))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, (3, 30, 70, 140)))
    assert standin.report()["counts"]["cuGraphLaunch"]


@pytest.mark.parametrize("function", ["cuGraphAddKernelNode", "cuGraphInstantiateWithFlags"])
def test_a_call_that_cannot_be_recorded_goes_on(model, file, function):
    module = torchkiln.load(file)
    standin.library().standin_fail(function.encode(), 0)
    assert is_replayed(lambda: assert_matches(module, model, torch.randn(5, 16)))


def test_a_failed_replay_leaves_the_module_working(model, file):
    module = torchkiln.load(file)

    def call():
        assert_matches(module, model, torch.randn(5, 16))

    assert is_replayed(call)
    standin.library().standin_fail(b"cuGraphLaunch", 0)
    with pytest.raises(torchkiln.KilnError, match="the call failed"):
        call()
    assert is_replayed(call)


def test_graphs_are_freed_with_the_module(file):
    standin.report()
    module = torchkiln.load(file)
    for _ in range(WARM):
        module(torch.ones(5, 16))
    del module
    counts = standin.report()["counts"]
    assert counts["cuGraphExecDestroy"] >= counts["cuGraphInstantiateWithFlags"] > 0
    assert counts["cuGraphDestroy"] == counts["cuGraphCreate"]
