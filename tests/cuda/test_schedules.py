"""Every schedule of the kernels for decoding, for long rows, for Hopper and for TF32."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import gpu_families, standin, toolkit
from support.drawn_cases import Case, check_every_schedule
from support.helpers import Function, build
from torch import nn, randn

import torchkiln
from torchkiln.common.gpus import HOPPER

pytestmark = pytest.mark.usefixtures("exact_buffers", "ptx_files")

# So few blocks that each takes several tiles.
SMALL_HOPPER = {
    "arch": "sm_90a",
    "device": standin.HOPPER,
    "gpu": replace(HOPPER, multiprocessors=2),
}


def assert_no_conflicts(kernel):
    own = [x for x in standin.report()["launches"] if x["kernel"].startswith(kernel)]
    assert own
    assert not any(x["main_loop_bank_conflicts"] for x in own)


class Gating(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(136, 150), nn.Linear(136, 150)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


HOPPER_CASES = {
    "persistent_gemm of more steps than stages": lambda: Case(
        nn.Linear(584, 70).half(), (randn(300, 584).half(),), [(0,)], (randn(7, 584).half(),)
    ),
    "persistent_gemm of two parts": lambda: Case(
        Gating().bfloat16(), (randn(140, 136).bfloat16(),)
    ),
    "persistent_gemm of batches": lambda: Case(
        lambda x, y: x @ y.mT, (randn(3, 70, 128).half(), randn(3, 24, 128).half())
    ),
    "attention": lambda: Case(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        tuple(randn(3, 1, 1, 290, 72).half()),
    ),
}


@pytest.mark.parametrize("name", HOPPER_CASES)
def test_on_hopper(name):
    check_every_schedule(name.split()[0], HOPPER_CASES[name], target="cuda", **SMALL_HOPPER)
    assert_no_conflicts(name.partition("_")[0])


@pytest.mark.parametrize("family", gpu_families.FAMILIES)
def test_on_any_card(family):
    gpu_families.check_family(family, target="cuda")


@pytest.mark.parametrize(("family", "rows", "count"), [("int4_gemv", 1, 5), ("gemm", 37, 1)])
def test_int4(family, rows, count):
    gpu_families.check_int4_schedules(family, rows, count, target="cuda")
    assert_no_conflicts("matmul_int4" if rows > 1 else "matvec_int4")


def test_parallel_kernels():
    gpu_families.check_parallel_kernels(target="cuda")
    scatters = [x for x in standin.report()["launches"] if x["kernel"].startswith("scatter")]
    per_warp = (sum(x["instructions"].values()) * 32 / x["threads"] / x["blocks"] for x in scatters)
    assert max(per_warp) < 1100  # Less than an instruction for each update.


def tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def test_tf32_rounds_operands_to_the_nearest():
    def layers(x, y, image, filters, q, k, v):
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x @ y.T, F.conv2d(image, filters, padding=1), attended, torch.cdist(x, y)

    shapes = (70, 50), (90, 50), (2, 12, 9, 9), (20, 12, 3, 3), *[(1, 2, 150, 40)] * 3
    inputs = [randn(x) for x in shapes]
    module = torchkiln.compile(Function(layers), tuple(inputs), target="cuda", precision="tf32")
    standin.report()
    found, exact = module(*inputs), layers(*(x.double() for x in inputs))
    rounded = layers(*(tf32(x).double() for x in inputs))
    assert_no_conflicts(("matmul", "conv", "attention"))
    # Attention's weights are rounded too, and the products in cdist cancel.
    for ours, theirs, limit in zip(found, (*rounded[:3], exact[3]), (2e-5, 2e-5, 1e-3, 2e-5)):
        assert (ours - theirs).abs().max() < limit
    assert (found[0] - exact[0]).abs().max() > 1e-3
    # The stored results come from a CPU that rounds alike.
    assert module.info["verification"]["status"] == "verified"


@pytest.mark.parametrize(
    "options",
    [{"target": "cpu"}, {"target": "cuda", "arch": "sm_75"}, {"target": "cuda", "portable": True}],
)
def test_tf32_needs_tensor_cores(options):
    with pytest.raises(torchkiln.KilnError, match="TF32"):
        build(nn.Linear(32, 32), randn(8, 32), precision="tf32", **options)


def test_hopper_takes_the_softmax_while_a_product_runs(ptx_files):
    inputs = randn(3, 8, 8, 1024, 64).half()
    build(F.scaled_dot_product_attention, *inputs, target="cuda", arch="sm_90a")
    file = ptx_files[-1]
    loop = toolkit.main_loop(file, toolkit.assemble(file, "sm_90a").popitem()[0], "sm_90a")
    # The order of the machine code, since ptxas moves waits.
    steps = (x.split()[-1] for x in loop if x.startswith(("HGMMA", "MUFU", "WARPGROUP.DEPBAR")))
    assert [x for x, _ in itertools.groupby(steps)] == ["0x0", "HGMMA", "0x1", "MUFU"]
