"""The block tile, matrix by vector and attention that Metal and Vulkan share, at drawn shapes."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support import gpu_families
from support.catalog import at_sizes
from support.drawn_cases import check_together, drawn
from support.gpus import require_vulkan
from support.helpers import check
from support.machines import kernels_of
from support.metal import standing_in
from support.quantization import Gated, Quantizable, gated_cases, image_cases
from torch import nn

from torchkiln.common.gpus import COOPERATIVE_SIDES, Gpu
from torchkiln.runtime.devices.vulkan import features

TARGETS = [{"target": "vulkan"}, {"target": "metal"}]
APPLE7 = {"target": "metal", "arch": "apple7"}
sizes = st.sampled_from([13, 1, 2, 8, 64, 97, 300])
depths = st.sampled_from([72, 1, 7, 32, 129, 520])
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(autouse=True, scope="module")
def devices():
    require_vulkan()
    with standing_in():
        yield


def randn(*shape, dtype):
    return torch.randn(shape).to(dtype)


def product(rows, depth, columns, dtype, is_dynamic, is_gated):
    if is_gated:
        counts = (max(rows, 2), rows + 70, 1) if is_dynamic else (rows,)
        model = Gated(depth, columns, 9).to(dtype)
        return at_sizes(model, lambda n: randn(n, depth, dtype=dtype), *counts)

    def operands(more):
        return [randn(2, x + more, depth + more, dtype=dtype) for x in (rows, columns)]

    return at_sizes(lambda x, y: x @ y.mT, operands, *((5, 0) if is_dynamic else (0,)))


def convolution(rank, channels, geometry, groups, dtype, is_dynamic):
    layer = getattr(nn, f"Conv{rank}d")(*(x * groups for x in channels), *geometry, groups)

    def image(n):
        return randn(n, layer.in_channels, *range(9 + n, 9 + n + rank), dtype=dtype)

    return at_sizes(nn.Sequential(layer, nn.ReLU()).to(dtype), image, *(2, 1)[: 1 + is_dynamic])


def attention(lengths, features, masking, heads, dtype, is_dynamic):
    def operands(more):
        queries, keys = lengths[0] + more * (lengths[0] > 1), lengths[1] + 7 * more
        shapes = (heads[0], queries, features[0]), *((heads[1], keys, x) for x in features)
        mask = torch.randn(queries, keys)
        mask = mask.to(dtype) if masking == "float" else mask > -0.5
        return *(randn(2, *shape, dtype=dtype) for shape in shapes), mask

    def attend(q, k, v, mask):
        mask, is_causal = None if masking in ("causal", "none") else mask, masking == "causal"
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    return at_sizes(attend, operands, *(0, 3)[: 1 + is_dynamic])


products = st.tuples(st.just(product), sizes, depths, sizes, dtypes, st.booleans(), st.booleans())
convolutions = st.tuples(
    st.just(convolution),
    st.integers(1, 2),
    st.tuples(st.sampled_from([16, 3, 20]), st.sampled_from([24, 1, 72])),
    st.tuples(st.sampled_from([3, 2, 5]), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)),
    st.sampled_from([1, 1, 3]),
    dtypes,
    st.booleans(),
)
attentions = st.tuples(
    st.just(attention),
    st.tuples(st.sampled_from([70, 1, 5, 130]), st.sampled_from([100, 2, 64])),
    st.sampled_from([(64, 64), (7, 7), (20, 36), (128, 128), (200, 136)]),
    st.sampled_from(["causal", "none", "bool", "float"]),
    st.sampled_from([(4, 2), (2, 2)]),
    dtypes,
    st.booleans(),
)


@drawn(st.one_of(products, convolutions, attentions), machines=lambda: [*TARGETS, APPLE7])
def test_any_layer(drawn):
    make, *values = drawn
    return make(*values)


def cooperative():
    """lavapipe's subgroups have 8 threads with AVX2 or later, and its fragments are 8 × 8."""
    size, sides = features()[0]
    if COOPERATIVE_SIDES.get(size) not in sides:
        pytest.skip(
            "it needs a Vulkan device with cooperative matrices, such as Mesa 26's lavapipe"
        )
    return {"target": "vulkan", "arch": f"coopmat{size}"}


@pytest.mark.drawn
@pytest.mark.parametrize("options", [cooperative, lambda: APPLE7])
def test_every_tiling_on_matrix_units(options):
    uses = Counter()

    def least_used_tiling(_op, candidates):
        own = [x for x in candidates if x.family == "gemm"]
        if not own:
            return candidates[0]
        uses[(chosen := min(own, key=lambda x: uses[x.schedule.tiling])).schedule.tiling] += 1
        return chosen

    cases = [product(70, 72, 45, torch.float16, False, True)]
    cases += [product(70, 40, 45, torch.float16, True, False) for _ in range(3)]
    cases += [convolution(2, (x, 24), (3, 1, 1, 1), 1, torch.float16, False) for x in (3, 20)]
    (module,) = check_together(cases, [options() | {"picker": least_used_tiling}])
    assert set(uses) == set(Gpu().tilings)
    image = module._engine.archive.image.tobytes()
    assert b"SPV_KHR_cooperative_matrix" in image or b"simdgroup_multiply_accumulate" in image


@pytest.mark.drawn
def test_decoding_and_parallel_kernels():
    gpu_families.check_parallel_kernels(target="metal")
    gpu_families.check_int4_schedules("int4_gemv", 2, 3, target="metal")
    cases = [make() for make in gpu_families.FAMILIES.values()]
    cases.append(gpu_families.scatters(1100, 1, 300, torch.int32))
    check_together(cases, [{"target": "vulkan"}])


@pytest.mark.drawn
@pytest.mark.parametrize(
    ("cases", "scheme", "target"),
    [
        (gated_cases, "int8-weights", "vulkan"),
        (gated_cases, "int4-weights", "metal"),
        (image_cases, "int8", "metal"),
    ],
)
def test_quantized_layers(cases, scheme, target):
    Quantizable(cases(), scheme, is_calibrated=cases is image_cases).check(target=target)


@pytest.mark.parametrize("target", ["vulkan", "metal"])
def test_hidden_rows_and_integers(target):
    q, k, v = torch.randn(3, 1, 2, 70, 32)
    mask = torch.zeros(70, 70)
    mask[0], mask[1, :40], mask[3, 50], mask[4] = -math.inf, -math.inf, math.nan, -3e38

    def model(q, k, v, mask, counts):
        return F.scaled_dot_product_attention(q, k, v, mask), counts @ counts.T

    module = check(model, q * 0, k, v, mask, torch.randint(1 << 20, (9, 21)), target=target)
    assert {"attention", "matmul"} <= set(kernels_of(module))
    assert "softmax" not in kernels_of(module)


def test_a_check_that_folds_to_a_constant():
    check(lambda x, y: (x * y).gather(0, (x * y > 0).long()), *torch.randn(2, 6), target="metal")


def test_more_workgroups_than_one_axis_holds():
    check(
        lambda x: x.flip(0), torch.randint(99, (65_600 * 256,), dtype=torch.int8), target="vulkan"
    )
