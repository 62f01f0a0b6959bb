"""What can be known of speed without a GPU. `pytest -s` prints the figures of the manual."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import standin, toolkit
from support.helpers import assert_close, build
from support.machines import check_on
from torch import nn
from torch.export import Dim

from torchkiln.common.gpus import HOPPER, TensorCoreGpu

pytestmark = pytest.mark.usefixtures("ptx_files")

SECTOR, TILE = 32, 128


class ChannelsLast(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def run_once(model, *inputs, **options):
    """The counters of its one kernel. Eager runs in f32, which is much quicker on a CPU."""
    module = build(model.to(inputs[0].dtype), *inputs, target="cuda", arch="sm_80", **options)
    standin.report()
    found = module(*inputs)
    (launch,) = standin.report()["launches"]
    if not options.get("quantize"):
        with torch.no_grad():
            assert_close(found, model.float()(*(x.float() for x in inputs)).to(found.dtype))
    return launch


def check_tiled(name, launch, file, loaded_bytes, stored_bytes):
    """The bytes are those that each block must move, for this tiling."""
    sectors = launch["loads"]["sectors"] + launch["stores"]["sectors"]
    excess = sectors / ((loaded_bytes + stored_bytes) / SECTOR)
    shares, registers = [], []
    for arch in toolkit.ARCHS:
        loop = toolkit.main_loop(file, launch["kernel"], arch)
        shares.append(loop.count("HMMA") / len(loop))
        registers.append(toolkit.assemble(file, arch)[launch["kernel"]][1])
    print(f"\n{name}: {excess:.3f} of the least sectors, mma {shares}, registers {registers}")
    assert launch["main_loop_instructions"]["mma"] == launch["instructions"]["mma"]
    assert launch["main_loop_bank_conflicts"] == 0
    assert 1 <= excess <= 1.1
    return min(shares)


@pytest.mark.parametrize("dynamic", [False, True])
def test_matmul(ptx_files, dynamic):
    rows, depth, columns = 1664, 1024, 1024
    x, shapes = torch.randn(rows, depth).half(), ({0: Dim("rows")},) if dynamic else None
    launch = run_once(nn.Linear(depth, columns), x, dynamic=shapes)
    loaded = (rows // TILE) * (columns // TILE) * 2 * TILE * depth * 2
    assert check_tiled("matmul", launch, ptx_files[-1], loaded, rows * columns * 2) >= 0.35


def test_convolution(ptx_files):
    batch, side, channels = 4, 56, 128
    model = ChannelsLast(nn.Conv2d(channels, channels, 3, padding=1))
    launch = run_once(model, torch.randn(batch, side, side, channels).half())
    pixels, taps_inside = batch * side**2, batch * (3 * side - 2) ** 2
    loaded = (taps_inside + pixels // TILE * TILE * 9) * channels * 2
    check_tiled("convolution", launch, ptx_files[-1], loaded, pixels * channels * 2)


def test_attention(ptx_files):
    heads, length, features = 16, 1024, 64
    launch = run_once(Attention(), *torch.randn(3, 1, heads, length, features).half())
    each = heads * length * features * 2
    check_tiled("attention", launch, ptx_files[-1], each * (1 + 2 * length // TILE), each)


def test_on_hopper_large_products_are_all_wgmma():
    def products(x, weight, image, filters, q):
        convolved = F.conv2d(image.permute(0, 3, 1, 2), filters, padding=1).permute(0, 2, 3, 1)
        return F.linear(x, weight), convolved, F.scaled_dot_product_attention(q, q, q)

    shapes = (256, 512), (256, 512), (1, 16, 16, 64), (128, 64, 3, 3), (1, 2, 256, 128)
    inputs, gpu = [torch.randn(x).half() for x in shapes], replace(HOPPER, multiprocessors=2)
    options = {"target": "cuda", "arch": "sm_90a", "gpu": gpu, "device": standin.HOPPER}
    launches = standin.launches_of(check_on("host", products, *inputs, **options), *inputs)
    tiled = [x for x in launches if x["main_loop_instructions"]]
    assert sorted(x["kernel"].partition("_")[0] for x in tiled) == [
        "attention",
        "conv",
        "persistent",
    ]
    for launch in tiled:
        assert not {"mma", "ldmatrix"} & launch["instructions"].keys()
        assert launch["main_loop_bank_conflicts"] == 0


@pytest.mark.parametrize(("quantize", "size"), [(None, 2), ("int8-weights", 1)])
def test_matrix_by_vector_streams_each_weight_once_on_every_multiprocessor(quantize, size):
    launch = run_once(nn.Linear(2048, 576), torch.randn(1, 2048).half(), quantize=quantize)
    assert launch["blocks"] >= TensorCoreGpu().multiprocessors
    assert launch["loads"]["wide_bytes"] >= 0.99 * launch["loads"]["bytes"]
    assert launch["loads"]["distinct_sectors"] <= 1.01 * 2048 * 576 * size / SECTOR


def test_a_layer_at_batch_one_fills_the_card():
    model = ChannelsLast(nn.Conv2d(512, 512, 3, padding=1)).half()
    x = torch.randn(1, 7, 7, 512).half()
    tiles, _ = standin.launches_of(build(model, x, target="cuda"), x)
    assert tiles["blocks"] >= 0.85 * TensorCoreGpu().multiprocessors


STREAMING = {
    "rms_norm": (lambda x: F.rms_norm(x, x.shape[-1:]), (64, 4096)),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:]), (64, 768)),
    "group_norm": (lambda x: F.group_norm(x, 8), (2, 64, 32, 32)),
    "instance_norm": (lambda x: F.instance_norm(x), (2, 16, 32, 32)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), (4, 16, 32, 32)),
    "softmax": (lambda x: x.softmax(-1), (64, 1000)),
    "column_softmax": (lambda x: x.softmax(0), (64, 1024)),
    "renorm": (lambda x: x.renorm(2, 0, 1), (64, 1024)),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), (1, 16, 32, 32)),
    "pixel_shuffle_by_3": (lambda x: F.pixel_shuffle(x, 3), (1, 18, 32, 32)),
    "pixel_unshuffle": (lambda x: F.pixel_unshuffle(x, 2), (1, 16, 32, 32)),
    "transpose": (lambda x: x.T.contiguous(), (256, 512)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_streaming_ops_read_their_input_once_in_wide_accesses(dtype):
    inputs = [torch.randn(shape).to(dtype) for _, shape in STREAMING.values()]
    module = build(
        lambda *all: [f(x) for (f, _), x in zip(STREAMING.values(), all)], *inputs, target="cuda"
    )
    launches = standin.launches_of(module, *inputs)
    for side in ("loads", "stores"):
        assert sorted(x[side]["bytes"] for x in launches) == sorted(x.nbytes for x in inputs)
        assert all(x[side]["wide_bytes"] == x[side]["bytes"] for x in launches)
