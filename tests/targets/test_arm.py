"""The real aarch64 code, under QEMU."""

import pytest
import torch
import torch.nn.functional as F
from support.arm import LEVELS, needs_qemu, run_on_arm
from support.catalog import FAMILIES, at_sizes, check_family, detection
from support.drawn_cases import check_together
from support.helpers import slow
from support.machines import kernels_of
from support.quantization import Blocks, Gated, Quantizable, gated_cases, image_cases
from torch import nn
from torch.utils import _pytree as pytree

from benchmarks import neon
from torchkiln.common import cpus


@needs_qemu
@pytest.mark.drawn
@pytest.mark.parametrize(
    ("cases", "scheme"),
    [(gated_cases, "int8"), (gated_cases, "int4-weights"), (image_cases, "int8")],
)
def test_each_level_gives_the_portable_lowerings_integers(cases, scheme):
    model = Quantizable(cases(), scheme, is_calibrated=cases is image_cases)
    # Without a dot product, fewer layers are in int8.
    twins = [model.build(portable=True, machine=cpus.LEVELS[x].machine) for x in LEVELS[:2]]
    for level, twin in zip(LEVELS, [*twins, twins[1]]):
        module = model.build(cpu=level)
        for inputs in (model.inputs, model.others):
            found = run_on_arm(module, *pytree.tree_leaves(inputs))
            for ours, theirs in zip(found, twin(*inputs), strict=True):
                # A rare value rounds the other way.
                assert torch.dist(ours, theirs) < 1e-3 * theirs.norm()


def every_kernel():
    def of(*shape, dtype=torch.float32):
        return lambda n: torch.randn(n, *shape).to(dtype)

    def attend(x):
        one = F.scaled_dot_product_attention(x[:, :, :1], x, x)
        return F.scaled_dot_product_attention(x, x, x * 2, is_causal=True), one

    def dense(x):
        return torch.cat([F.max_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 3, 1, 1)], 1).transpose(1, 3)

    def ordered(x):
        return x.cumsum(1), x.cummax(0), x.sort(stable=True), x.index_add(1, x[0].argsort(), x)

    def maps(x):
        return F.gelu(F.layer_norm(x, [70])).softmax(0), x.sin() * x.exp(), x.abs() ** x, x.half()

    static = {
        "one row": (Gated(64, 96, 70), of(64), 1),
        "winograd": (nn.Conv2d(32, 35, 3, padding=1), of(32, 30, 29), 1),
        "blocks": (Blocks(), of(3, 45, 38), 2),
        "distances": (lambda x: (torch.cdist(x, x, 1), F.pdist(x)), of(37), 21),
        "half": (nn.Linear(40, 33).half(), of(40, dtype=torch.float16), 9),
    }
    dynamic = {
        "rows": (Gated(100, 70, 19), of(100), 7, 50),
        "attention": (attend, of(2, 70, 24), 2, 3),
        "pools": (dense, of(5, 9, 8), 2, 3),
        "orders": (ordered, of(300), 3, 5),
        "maps": (maps, of(70), 5, 18),
        "lstm": (nn.LSTM(9, 100), of(7, 9), 3, 8),
        "nms": (lambda *x: detection.ops.nms(*x[:2], 0.3), detection.scored, 20, 90),
    }
    cases = {name: at_sizes(*parts) for name, parts in (static | dynamic).items()}
    for name, case in cases.items():
        case.drawn = name
    return list(cases.values())


@needs_qemu
@pytest.mark.parametrize("level", [LEVELS[0], *map(slow, LEVELS[1:])])
def test_every_float_kernel(level):
    (module,) = check_together(every_kernel(), [{"cpu": level}])
    names = {name.partition("_")[0] for name in kernels_of(module)}
    assert names >= {
        "matmul",
        "conv",
        "winograd",
        "pointwise",
        "attention",
        "max",
        "cdist",
        "pdist",
    }
    assert names >= {"softmax", "scan", "sort", "scatter", "lstm", "nms", "transpose"}


@needs_qemu
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    check_family(family, {"cpu": LEVELS[0]}, without=["short rows"])  # That one has state.


@pytest.mark.parametrize("name", ["linear", "convolution", "int8 linear"])
def test_the_tile_fills_the_registers_and_multiplies_by_lane(name):
    for loop in neon.main_loops(name):
        assert (loop.registers, loop.spills) == (32, False)
        assert all(line.endswith("]") for line in loop.products)
