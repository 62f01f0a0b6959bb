import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.helpers import assert_close, build
from torch.export import Dim

import torchkiln
from torchkiln.runtime.memory.buffers import address_of
from torchkiln.runtime.memory.caching_allocator import BlockCache

MIB = 1 << 20
SMALL, LARGE = np.ones(8, np.float32), np.ones(4200, np.float32)  # The latter gives 67 MiB.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def outer(x):
        return (x[:, None] * x).softmax(0) * x.sum()

    path = tmp_path_factory.mktemp("large") / "outer.vmfb"
    build(outer, torch.ones(8), dynamic=({0: Dim("n")},)).save(path)
    return path


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_output_is_reused_only_once_it_is_dropped(path, threads):
    resource = pytest.importorskip("resource")
    module = torchkiln.load(path, threads)
    kept = module(LARGE)[-1:, ::2]
    for _ in range(3):
        np.testing.assert_allclose(module(LARGE * 2)[-1], 2, rtol=1e-4)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    module(LARGE * 3)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 4000  # Of 17,000 pages.
    del module
    gc.collect()
    np.testing.assert_allclose(kept, 1, rtol=1e-4)


_FAULTS_OF_CALLS = """
import resource, sys, numpy, torchkiln
module, x = torchkiln.load(sys.argv[1], threads=1), numpy.ones(400_000, numpy.float32)
counts = [module(x).size and resource.getrusage(resource.RUSAGE_SELF).ru_minflt for _ in range(20)]
print(counts[-1] - counts[-11])
"""


def test_warm_calls_of_a_few_megabytes_take_no_new_pages(tmp_path):
    """In a process of its own, where malloc has not yet seen anything larger."""
    build(lambda x: x.sign().cumprod(0), torch.ones(400_000)).save(tmp_path / "m.vmfb")
    command = [sys.executable, "-c", _FAULTS_OF_CALLS, tmp_path / "m.vmfb"]
    assert int(subprocess.check_output(command)) < 100  # Each call writes 780 pages.


def test_small_and_large_calls_mix_and_leave_the_file_as_it_was(path, tmp_path):
    module = torchkiln.load(path)
    with ThreadPoolExecutor(3) as pool:
        requests = [x * n for n, x in enumerate([SMALL, LARGE] * 3)]
        corners = list(pool.map(lambda x: float(module(x)[-1, -1]), requests))
    assert corners == pytest.approx(range(6), rel=1e-4)
    (module := torchkiln.load(path))(LARGE)
    module.save(tmp_path / "again.vmfb")
    assert (tmp_path / "again.vmfb").read_bytes() == path.read_bytes()
    assert pickle.loads(pickle.dumps(module))(SMALL)[0, 0] == pytest.approx(1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_makes_a_large_call(path):
    module = torchkiln.load(path)
    module(LARGE)
    if (child := os.fork()) == 0:
        try:
            os._exit(round(module(LARGE * 7)[0, 0]))
        finally:
            os._exit(1)
    assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == 7


def test_an_interrupt_while_allocating_stays_an_interrupt(path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    module = torchkiln.load(path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockCache, "lend", interrupted)
        module(LARGE)
    assert module(LARGE)[0, 0] == pytest.approx(1, rel=1e-4)


def test_state_a_changed_input_and_outside_weights_in_a_large_call(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(9 * MIB))
            self.scale = torch.nn.Parameter(torch.rand(999), requires_grad=False)

        def forward(self, x):
            self.total += x.mul_(2)
            return (self.total * 2).bfloat16(), self.scale * x[0], self.scale, x[:0] + 1

    model, x = Model(), torch.ones(9 * MIB)
    module, ours = build(model, x, weights=tmp_path / "w.safetensors"), x.clone()
    results = [module(ours) for _ in range(3)]
    del module
    gc.collect()
    assert_close((results, ours), ([model(x) for _ in range(3)], x))


def test_blocks_are_reused_and_outgrown_ones_are_freed():
    blocks = BlockCache()
    loan = blocks.lend(8 * MIB)
    address, memory = address_of(loan), weakref.ref(loan.base)
    assert address_of(blocks.lend(8 * MIB)) != address
    del loan
    assert address in {address_of(x) for x in (blocks.lend(7 * MIB), blocks.lend(7 * MIB))}
    loan = blocks.lend(30 * MIB)
    assert memory() is None
    memory = weakref.ref(loan.base)
    del blocks, loan
    assert memory() is None
