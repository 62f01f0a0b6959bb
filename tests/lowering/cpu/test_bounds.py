"""Kernels at ragged sizes, with each input hard against a page that cannot be touched.

IREE allocates the other buffers, so every store is also compiled with a check that traps.
"""

import ctypes
import faulthandler
import mmap
import os
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from passes.test_quantized import Layer, integers
from support.helpers import Function, build, slow
from support.machines import check_on, kernels_of

from torchkiln.common.dtypes import I32, I64
from torchkiln.dialect.scalar import number
from torchkiln.ir.builder import create, parse_type, value_of
from torchkiln.ir.index import RuntimeIndex, index_value
from torchkiln.lowering.kernels.control import when
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import Vectors, both, integer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")

CASES = {
    "map": (lambda x, y: (x + y).tanh(), (4, 3, 7), (4, 1, 7)),
    "norm": (lambda x, y: F.layer_norm(x, (37,)) + y.softmax(0), (4, 37), (4, 37)),
    "matmul": (lambda x, y: x @ y, (4, 7, 19), (4, 19, 35)),
    "linear": (F.linear, (4, 7, 19), (36, 19)),
    "fft": (lambda x: torch.fft.rfft(x).abs() + x.cumsum(1)[:, :11], (4, 21)),
    "shallow_matmul": (lambda x, y: x @ y, (1003, 20), (20, 71)),
    "conv": (lambda x, w: F.conv2d(x, w, padding=2), (4, 3, 9, 13), (4, 3, 3, 3)),
    "channels_last": (
        lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, padding=1),
        (4, 5, 7, 19),
        (4, 19, 3, 3),
    ),
    "winograd": (
        lambda x: F.conv2d(x.permute(0, 3, 1, 2), WEIGHT, padding=1).permute(0, 2, 3, 1),
        (4, 13, 15, 35),
    ),
    "pointwise_depthwise": (
        lambda x, w, taps: F.conv2d(F.conv2d(x.permute(0, 3, 1, 2), w), taps, None, 2, 1, 1, 36),
        (4, 13, 27, 3),
        (36, 3, 1, 1),
        (36, 1, 3, 3),
    ),
    "pool": (
        lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1),
        (4, 7, 9, 19),
    ),
    "attention": (F.scaled_dot_product_attention, (4, 1, 19, 7), (4, 1, 21, 7), (4, 1, 21, 5)),
    "distances": (lambda x: (F.pdist(x), torch.cdist(x, x, 1)), (44, 7)),
    "copies": (
        lambda x: (x.mT.contiguous(), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3)),
        (4, 4, 9, 21),
    ),
    "lookups": (lambda x: (F.pad(x, (5, 9, 1, 1)), x.flip(1), torch.cat([x, x], 1)), (4, 11)),
}
WEIGHT = torch.randn(37, 35, 3, 3)


def guarded(array, at_end):
    """A copy that a read past this end of it would fault on."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    assert start % 16 == 0, "the runtime would copy it"
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def trap_outside(memory, offset, distances, mask):
    size = RuntimeIndex(
        value_of("memref.dim", [memory.memref, index_value(0)], parse_type("index"))
    )
    places = distances.to(I64) + integer(offset)
    outside = both((places < 0) | (places >= integer(size)), mask)
    with when(memory.vectors.number(memory.vectors.across("max", outside.to(I32)) > 0)):
        create("llvm.intr.trap")


@pytest.fixture(autouse=True)
def checked_stores(monkeypatch):
    store, scatter, store_element = Memory.store, Memory.scatter, Memory.store_element

    def checked_store(self, offset, value, mask=None):
        trap_outside(self, offset, self.vectors.counting(number(0, I64)), mask)
        store(self, offset, value, mask)

    def checked_scatter(self, offset, offsets, value, mask):
        trap_outside(self, offset, offsets, mask)
        scatter(self, offset, offsets, value, mask)

    def checked_store_element(self, offset, value):
        trap_outside(self, offset, number(0, I64), None)
        store_element(self, offset, value)

    monkeypatch.setattr(Memory, "store", checked_store)
    monkeypatch.setattr(Memory, "scatter", checked_scatter)
    monkeypatch.setattr(Memory, "store_element", checked_store_element)


def test_the_check_catches_a_missing_mask(monkeypatch):
    monkeypatch.setattr(Vectors, "mask", lambda *_: None)
    module = build(lambda x: x + 1, torch.ones(7))
    if (child := os.fork()) == 0:
        faulthandler.disable()
        module(np.ones(7, np.float32))
        os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) in (signal.SIGILL, signal.SIGTRAP)


@pytest.mark.parametrize("machine", ["avx2", "avx512", slow("neon")])
@pytest.mark.parametrize("name", CASES)
def test_kernels_stay_inside_their_buffers(name, machine):
    function, *shapes = CASES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    module = check_on(machine, function, *inputs)
    assert name != "pointwise_depthwise" or name in kernels_of(module)
    assert_reads_inside(module, inputs)


def int8_layers():
    layers = Layer(F.linear, (35, 19)), Layer(partial(F.conv2d, padding=1), (21, 19, 3, 3))
    model = Function(lambda x, y: (layers[0](x), layers[1](y.permute(0, 3, 1, 2))))
    model.layers = torch.nn.ModuleList(layers)
    return model, [integers(shape, torch.int8) for shape in ((16, 19), (4, 4, 7, 19))]


def scatters():
    def write(x, rows, index):
        spread = index[:, None].expand_as(rows)
        return x.index_add(0, index, rows), x.scatter_reduce(0, spread, rows, "amax"), x[index]

    return write, [torch.randn(8, 37), torch.randn(4, 37), torch.tensor([7, 0, 7, 2])]


@pytest.mark.parametrize("machine", ["avx2", slow("avx512"), slow("neon")])
@pytest.mark.parametrize("make", [int8_layers, scatters])
def test_so_do_int8_layers_and_scatters(make, machine):
    def nearly(ours, theirs):
        assert all((a.float() - b.float()).abs().max() <= 1 for a, b in zip(ours, theirs))

    model, inputs = make()
    assert_reads_inside(
        check_on(machine, model, *inputs, compare=nearly if make is int8_layers else None), inputs
    )


@pytest.mark.parametrize("name", ["map", "norm", "matmul", "conv", "attention", "lookups"])
def test_and_at_dynamic_sizes(name):
    function, *shapes = CASES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    # The example is larger along each axis that may vary, so a schedule for it overshoots.
    axes = [(-2,) if name in ("conv", "attention") else (-1,) for _ in shapes]
    axes = {"conv": [(2, 3), ()], "matmul": [(1,), (2,)], "norm": [(0,), (0,)]}.get(name, axes)
    axes = [[axis % len(shape) for axis in own] for own, shape in zip(axes, shapes)]
    example = [
        torch.randn([size + 9 * (axis in own) for axis, size in enumerate(shape)])
        for own, shape in zip(axes, shapes)
    ]
    assert_reads_inside(check_on("avx2", function, *example, dynamic=axes, other=inputs), inputs)


def assert_reads_inside(module, inputs):
    expected = module(*(x.numpy() for x in inputs))
    for at_end in (False, True):
        np.testing.assert_equal(module(*(guarded(x.numpy(), at_end) for x in inputs)), expected)
