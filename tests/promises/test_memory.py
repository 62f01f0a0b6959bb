"""Whatever eager remembers, a module remembers or refuses."""

import copy
import functools
import gc
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.helpers import assert_matches, build
from torch import nn

import torchkiln
from torchkiln.runtime.call.signals import poller
from torchkiln.runtime.call.state import State


class Remembers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.h, self.calls, self.seen, self.first = torch.zeros(3), 0, [], None
        self.step = forward

    def forward(self, x):
        return self.step(self, x)


def accumulate(self, x):
    self.h = self.h + x
    return self.h


def count(self, x):
    self.calls += 1
    return x * self.calls


def warm_up(self, x):
    self.calls += 1
    return x * (self.calls > 100)


def append(self, x):
    self.seen.append(x)
    return torch.stack(self.seen).sum(0)


def keep_first(self, x):
    self.first = x if self.first is None else self.first
    return x - self.first


def log(self, x):
    self.calls += 1
    self.h = x.relu()
    self.seen.append(x.sum())
    return self.h * 2


def cache(self, x):
    self.first = torch.arange(3) if self.first is None else self.first
    return x + self.first


def assert_untouched(model, h):
    assert model.h is h
    assert (h.tolist(), model.calls, model.seen, model.first) == ([0, 0, 0], 0, [], None)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (accumulate, "h"),
        (lambda self, x: self.h.add_(x) + 0, "h"),
        (count, "calls"),
        (warm_up, "calls"),
        (append, "seen"),
        (keep_first, "first"),
    ],
)
def test_a_plain_attribute_that_carries_over_is_refused(step, name):
    model = Remembers(step)
    h = model.h
    with pytest.raises(torchkiln.KilnError, match=f"remembers '{name}'.*Buffer"):
        build(model, torch.ones(3))
    assert_untouched(model, h)


@pytest.mark.parametrize("step", [log, cache])
def test_logs_and_caches_compile(step):
    model = Remembers(step)
    h, module = model.h, torchkiln.compile(model, (torch.ones(3),))
    assert_untouched(model, h)
    for _ in range(3):
        assert_matches(module, model, torch.randn(3))


class Schedule:
    def __init__(self):
        self.steps = 0

    def __call__(self):
        self.steps += 1
        return self.steps > 50


class Slotted:
    __slots__ = ("steps",)
    __init__, __call__ = Schedule.__init__, Schedule.__call__


STEPS = 0


def count_globally(_):
    global STEPS
    STEPS += 1
    return STEPS > 50


def counting_closure():
    steps = 0

    def count():
        nonlocal steps
        steps += 1
        return steps > 50

    return count


def count_in(holder, key):
    holder[key] += 1
    return bool(holder[key] > 50)


# What the model holds, how a call asks it whether it is past call 50, and the name that is given.
COUNTERS = {
    "helper": (Schedule, lambda held: held(), "held.steps"),
    "slots": (Slotted, lambda held: held(), "held.steps"),
    "deep": (
        lambda: {"a": [(SimpleNamespace(b=Schedule()),)]},
        lambda held: held["a"][0][0].b(),
        "held.a.b.steps",
    ),
    "dict": (lambda: {"n": 0}, lambda held: count_in(held, "n"), "held.n"),
    "array": (lambda: np.zeros(1), lambda held: count_in(held, 0), "held"),
    "length": (deque, lambda held: held.append(0) or len(held) > 50, "held"),
    "iterator": (itertools.count, lambda held: next(held) > 50, "held"),
    "closure": (counting_closure, lambda held: held(), "steps"),
    "global": (int, count_globally, "STEPS"),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_count_that_matters_only_later_is_refused_wherever_it_is_kept(kind):
    make, is_late, name = COUNTERS[kind]
    model = Remembers(lambda self, x: x * (2 if is_late(self.held) else 1))
    model.held = make()
    with pytest.raises(torchkiln.KilnError, match=f"remembers '{name}'"):
        build(model, torch.ones(3))
    assert STEPS == 0


def test_no_fake_tensor_is_left_in_a_container_or_a_cache():
    @functools.lru_cache
    def ramp(count):
        return torch.arange(count)

    def keep(self, x):
        for container in (self.recent, self.long):
            container.append(x)
        self.counts["calls"] += 1
        return x + ramp(3)

    model = Remembers(keep)
    model.recent, model.long, model.counts = deque(maxlen=4), [0] * 2000, Counter(calls=0)
    torchkiln.compile(model, (torch.ones(3),))
    assert (list(model.recent), model.long, model.counts) == ([], [0] * 2000, {"calls": 0})
    assert type(model(torch.ones(3))) is torch.Tensor


def test_compiling_between_forward_and_backward(caplog):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(5, 3)
    loss, before = model(x).square().sum(), copy.deepcopy(model.state_dict())
    torchkiln.compile(model, (x,))
    loss.backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "the batch norm '1' is in training mode" in caplog.text


def test_compiling_in_two_threads(caplog):
    stderr, log, done = sys.stderr, logging.getLogger("app"), threading.Event()
    models, x = [nn.Linear(3, width) for width in (4, 5)], torch.randn(5, 3)
    shapes = ({0: torch.export.Dim.AUTO},)

    def chatter():
        for count in itertools.count(1):
            log.warning("heard")
            if done.wait(0.01):
                return count

    with ThreadPoolExecutor(3) as pool:
        said = pool.submit(chatter)
        try:
            modules = list(pool.map(lambda m: torchkiln.compile(m, (x,), None, shapes), models))
        finally:
            done.set()
    for module, model in zip(modules, models):
        assert_matches(module, model, x)
    assert (sys.stderr, caplog.text.count("heard")) == (stderr, said.result())


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_changed_input_that_shares_memory(make):
    module = build(lambda a, b: a.add_(1) * b, torch.ones(2), torch.ones(2))
    twos = make(np.full(4, 2, np.float32))
    for a, b in ((twos[:2], twos[:2]), (twos[:2], twos[1:3])):
        with pytest.raises(torchkiln.KilnError, match="shares memory with input"):
            module(a, b)
    with pytest.raises(torchkiln.KilnError, match="broadcast"):
        module(torch.ones(1).expand(2), twos[:2])
    assert module(twos[::2], twos[1::2]).tolist() == [6, 6]
    assert twos.tolist() == [3, 2, 3, 2]


def test_a_changed_input_that_no_longer_fits():
    module, small = (
        build(lambda x: x.add_(100) + 0, torch.zeros(2).long()),
        np.full(2, 100, np.int8),
    )
    with pytest.raises(torchkiln.KilnError, match="do not fit in int8"):
        module(small)
    assert small.tolist() == [100, 100]
    module(wider := small.astype(np.int32))
    assert wider.tolist() == [200, 200]


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return self.a.add_(1) - self.b.add_(1), x @ x


def test_an_interrupt_between_two_buffers_demands_a_reset(monkeypatch):
    module, x, original = (
        build(Twins(), torch.ones(2, 2)),
        np.ones((2, 2), np.float32),
        State.update,
    )

    def update(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(State, "update", update)
        module(x)
    with pytest.raises(torchkiln.KilnError, match=r"reset\(\)"):
        module(x)
    module.reset()
    assert module(x)[0] == 0


INTERRUPTED = """
import os, random, signal, sys, numpy as np, torchkiln
module, x = torchkiln.load(sys.argv[1], threads=np.int64(2)), np.ones((128, 128), np.float32)
module(x)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range(2000):  # Each call makes a context, as one after an interrupt does.
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
        while True:
            module._engine.session(2)._new_context()
    except KeyboardInterrupt:
        pass
for _ in range(500):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
        while True:
            assert module(x)[0] == 0
    except KeyboardInterrupt:
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
    try:
        assert module(x)[0] == 0
    except torchkiln.KilnError:
        module.reset()
# Some libraries keep the main module alive until the modules that it uses are gone.
sys.modules["torchkiln.runtime.engine"].os = None
"""


@pytest.mark.skipif(
    not hasattr(os, "SCHED_BATCH") or not hasattr(signal, "setitimer"), reason="Linux"
)
def test_real_interrupts_and_a_silent_exit(tmp_path):
    build(Twins(), torch.ones(128, 128)).save(tmp_path / "m.vmfb")
    command = [sys.executable, "-c", INTERRUPTED, tmp_path / "m.vmfb"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")


def test_dropping_a_poller_runs_no_call_that_could_lose_an_interrupt():
    poller(errors := [])
    gc.collect()
    assert errors == []


def test_a_hook_that_the_first_call_adds_is_added_once():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.is_hooked = nn.ReLU(), False

        def forward(self, x):
            if not self.is_hooked:
                self.layer.register_forward_hook(lambda _module, _inputs, y: y * 2)
                self.is_hooked = True
            return self.layer(x)

    model, x = Lazy(), torch.ones(3)
    module = torchkiln.compile(model, (x,))
    assert (model.is_hooked, len(model.layer._forward_hooks)) == (False, 0)
    assert module(x).tolist() == model(x).tolist() == [2, 2, 2]
