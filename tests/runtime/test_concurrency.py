import gc
import multiprocessing
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchkiln
from torchkiln.runtime.module import engine_of

REQUESTS = [
    (np.full((1 + n % 8, 1 + n % 16), n), np.ones((1 + n % 8, 1 + n % 16), np.float32))
    for n in range(50)
]


def test_eight_threads_agree_with_serial_calls(module):
    expected = [module(*request) for request in REQUESTS]

    def serve(offset):
        numbers = (n % len(REQUESTS) for n in range(offset, offset + 1000))
        return sum(np.array_equal(module(*REQUESTS[n]), expected[n]) for n in numbers)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(serve, range(8))) == [1000] * 8


def test_outputs_outlive_their_module(module, encoder_path):
    short_lived = torchkiln.load(encoder_path, threads=3)
    outputs = [short_lived(*request) for request in REQUESTS]
    del short_lived
    gc.collect()
    assert all(
        np.array_equal(output, module(*request)) for output, request in zip(outputs, REQUESTS)
    )


def test_a_late_worker_owns_none_of_a_modules_memory(encoder, tmp_path):
    example = torch.ones(8, 16, dtype=torch.long), torch.ones(8, 16)
    torchkiln.compile(encoder, example, weights="w.safetensors").save(tmp_path / "m.vmfb")
    module = torchkiln.load(tmp_path / "m.vmfb", threads=2)
    module(*example)
    engine = engine_of(module)
    (session,) = engine._sessions.values()
    memory = [weakref.ref(array) for array in engine.memory]
    context = session._idle.pop().vm
    held_by_a_worker = session._module, session._index_of(engine.parameters)

    del module, engine, session
    gc.collect()
    assert [array() is None for array in memory] == [False, False]
    del context
    assert [array() is None for array in memory] == [True, True]
    del held_by_a_worker


def test_a_spawned_worker_receives_a_pickle(module):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(module, REQUESTS[47]).get(60), module(*REQUESTS[47]))


def run_script(script, path):
    prelude = (
        "import os, sys, time, numpy as np, torchkiln\nx = np.ones((8, 16), int), np.ones((8, "
        "16))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", prelude + script, path], capture_output=True, text=True, timeout=60
    )
    assert (done.stderr, done.returncode) == ("", 0)
    return done.stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_calls_and_exits(encoder_path):
    script = """
module = torchkiln.load(sys.argv[1], threads=2)
before = module(*x)
if os.fork() == 0:
    sys.exit(int(not np.array_equal(module(*x), before)))
print(os.wait()[1], np.array_equal(module(*x), before))
"""
    assert run_script(script, encoder_path) == ["0", "True"]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it lists threads in /proc")
def test_each_module_has_its_own_thread_count(encoder_path):
    script = """
def workers():
    names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    return sum("worker" in name for name in names)

for threads, total in ((1, 0), (3, 3), (5, 8)):
    torchkiln.load(sys.argv[1], threads)(*x)
    deadline = time.time() + 10  # A thread has its name only once it has been scheduled.
    while workers() < total and time.time() < deadline:
        time.sleep(0.01)
    print(workers())
"""
    assert run_script(script, encoder_path) == ["0", "3", "8"]


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 1000])
def test_a_bad_thread_count(encoder_path, threads):
    with pytest.raises(torchkiln.KilnError, match="threads must be"):
        torchkiln.load(encoder_path, threads)
