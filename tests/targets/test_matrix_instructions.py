"""vdpbf16ps, AMX and bfmmla: the real machine code, on a stand-in or under QEMU."""

import platform
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import x86
from support.arm import needs_qemu, run_on_arm
from support.drawn_cases import Case, Together
from support.helpers import assert_close
from support.machines import kernels_of, source_of
from support.pickers import drawing
from support.quantization import Gated, Quantizable, gated_cases, image_cases
from torch import nn
from torch.utils import _pytree as pytree

from torchkiln.common import cpus
from torchkiln.common.options import Options
from torchkiln.driver.trace import trace
from torchkiln.pipeline.iree_backend import IreeBackend

AMX = "x86-64-v4-amx"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stand-in is for x86")
with_avx512 = pytest.mark.skipif(not x86.HAS_AVX512, reason="this processor has no AVX-512")
pytestmark = pytest.mark.drawn


@pytest.fixture(autouse=True)
def amx_level(monkeypatch):
    monkeypatch.setitem(cpus.LEVELS, AMX, x86.amx_level())


def asks_for_amx(module):
    """Whether its code has `mov edi, ARCH_REQ_XCOMP_PERM`."""
    return b"\xbf\x23\x10\0\0" in module._engine.archive.image.tobytes()


def in_bf16(cases, level="x86-64-v4-bf16", **options):
    model, inputs = Together(cases).eval().requires_grad_(False), tuple(x.args for x in cases)
    axes = [pair for case in cases for pair in zip(case.args, case.dynamic or ())]
    options = Options(cpu=level, precision="bf16", **{"picker": drawing(level), **options})
    return model, IreeBackend(options).build(trace({"main": source_of(model, inputs, axes)}))


def drawn_layers(draw):
    """Ragged linears and convolutions. A NaN must stay in its row, or its windows."""
    for number in range(12):
        inputs, outputs = draw.choice([17, 32, 45, 64, 131]), draw.choice([5, 32, 70])
        if number % 2:
            layer, shape = nn.Linear(inputs, outputs), [draw.choice([1, 7, 33, 90]), inputs]
        else:
            groups, geometry = draw.choice([1, 1, 2]), [draw.randint(1, 2) for _ in range(3)]
            layer = nn.Conv2d(inputs * groups, outputs * groups, 3, *geometry, groups)
            shape = [2, inputs * groups, draw.randint(5, 7), draw.choice([9, 20, 41])]
        x, is_dynamic = torch.randn(shape), number % 3 == 0 and shape[0] > 1
        x.view(-1)[3] = torch.nan
        yield Case(layer, (x,), *([(0,)], (torch.cat([x, x + 1, -x])[1:],)) if is_dynamic else ())


@pytest.mark.parametrize(
    ("level", "run"),
    [
        pytest.param("x86-64-v4-bf16", x86.run_on_standin, marks=with_avx512),
        pytest.param(AMX, x86.run_on_standin, marks=on_x86),
        pytest.param("armv8.6-a-bf16", run_on_arm, marks=needs_qemu),
    ],
)
def test_bf16_precision_sums_the_exact_products_of_rounded_operands(level, run):
    cases = list(drawn_layers(random.Random(level)))
    model, module = in_bf16(cases, level, exact=True)
    assert {"matmul_bf16", "conv_bf16"} <= set(kernels_of(module))
    assert asks_for_amx(module) == (level == AMX)
    for layer in model.double().models:
        layer.weight.copy_(layer.weight.bfloat16())
    for given in ([x.args[0] for x in cases], [(x.other or x.args)[0] for x in cases]):
        for layer, x, ours in zip(model.models, given, run(module, *given), strict=True):
            exact = layer(x.bfloat16().double()).float()
            torch.testing.assert_close(ours, exact, rtol=0, atol=1e-5, equal_nan=True)


def drawn_attention(draw):
    """Each has a NaN in its first query, and if it hides no key an infinity in its last value."""
    for number in range(12):
        features, outputs = (draw.choice([8, 24, 33, 48, 64]) for _ in range(2))
        hiding = [{}, {"is_causal": True}, {}][number % 3]
        attend = partial(F.scaled_dot_product_attention, scale=0.25, **hiding)
        calls = []
        for _ in range(2):
            queries, keys = draw.choice([2, 17, 70]), draw.choice([3, 12, 31, 141])
            sides = (queries, features), (keys, features), (keys, outputs)
            calls.append([torch.randn(2, *side) for side in sides])
            calls[-1][0][0, 0, 0] = torch.nan
            if number % 3 == 0:
                calls[-1][2][0, -1, 0] = torch.inf
            if number % 3 == 2:
                calls[-1].append(torch.arange(keys).expand(queries, keys) <= keys // 2)
        axes = [(1,), (1,), (1,), (0, 1)]
        yield Case(attend, tuple(calls[0]), *(axes, tuple(calls[1])) if number % 2 else ())


@with_avx512
def test_bf16_attention_is_off_by_no_more_than_the_rounding_of_its_weights():
    cases = list(drawn_attention(random.Random(0)))
    _, module = in_bf16(cases)
    assert "attention_bf16" in kernels_of(module)
    for given in ([x.args for x in cases], [x.other or x.args for x in cases]):
        found = x86.run_on_standin(module, *pytree.tree_leaves(given))
        for case, operands, ours in zip(cases, given, found, strict=True):
            q, k, v = (x.bfloat16().double() for x in operands[:3])
            exact, most = (case.model(q, k, x, *operands[3:]).float() for x in (v, v.abs()))
            exact[0, 0] = torch.nan
            is_finite = exact.isfinite()
            assert ((ours - exact).abs() <= most * 2**-8 + 1e-5)[is_finite].all()
            torch.testing.assert_close(ours[~is_finite], exact[~is_finite], equal_nan=True)


@with_avx512
def test_bf16_convolutions_keep_winograd_and_fusion_where_they_pay():
    expanding = nn.Sequential(nn.Conv2d(24, 96, 1), nn.ReLU(), nn.Conv2d(96, 96, 3, groups=96))
    cases = [
        Case(nn.Conv2d(128, 128, 3), (torch.randn(1, 128, 38, 38),)),
        Case(expanding, (torch.randn(1, 24, 28, 28),)),
    ]
    model, module = in_bf16(cases, picker=None)
    assert {"winograd_6x6", "pointwise_depthwise_bf16"} <= set(kernels_of(module))
    for weight in (x for x in model.double().parameters() if x.dim() > 1):
        weight.copy_(weight.bfloat16())
    given = [x.args[0] for x in cases]
    for layer, x, ours in zip(model.models, given, x86.run_on_standin(module, *given), strict=True):
        assert_close(ours, layer(x.bfloat16().double()).float())


def test_direct_bf16_beats_winograd_on_a_small_image():
    case = Case(nn.Conv2d(256, 256, 3, padding=1), (torch.randn(1, 256, 8, 8),))
    assert "conv_bf16" in kernels_of(in_bf16([case], picker=None)[1])


@on_x86
def test_amx_gives_the_portable_lowerings_integers():
    wide = Case(Gated(300, 96, 70), (torch.randn(70, 300),))
    for model in (
        Quantizable([*gated_cases(), wide], "int8"),
        Quantizable(image_cases(), "int8", is_calibrated=True),
    ):
        module = model.build(cpu=AMX, picker=drawing(model.scheme))
        twin = model.build(portable=True, machine=cpus.LEVELS[AMX].machine)
        assert asks_for_amx(module)
        for inputs in (model.inputs, model.others):
            found = x86.run_on_standin(module, *pytree.tree_leaves(inputs))
            for ours, theirs in zip(found, twin(*inputs), strict=True):
                # A rare value rounds the other way.
                assert torch.dist(ours, theirs) < 1e-3 * theirs.norm()
