"""Each kernel, at drawn shapes and under every tiling."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from passes.test_quantized import Layer, integers
from support import standin
from support.helpers import assert_close, randomized
from support.machines import check_on, kernels_of
from support.orderings import check_each_kind
from support.pickers import drawing
from torch import nn

from torchkiln.common.gpus import HOPPER, TensorCoreGpu

pytestmark = pytest.mark.usefixtures("exact_buffers", "ptx_files")

DEFAULT = TensorCoreGpu()
sizes = st.sampled_from([13, 1, 2, 8, 64, 97, 136, 300])
depths = st.sampled_from([72, 1, 7, 32, 129, 256, 520])
dtypes = st.sampled_from([torch.float16, torch.float32, torch.bfloat16])
cards = st.sampled_from([DEFAULT, HOPPER, replace(HOPPER, multiprocessors=3)])


# The options for a card, under which each op draws one of the schedules that it lists.
gpus = st.builds(lambda card, seed: {"gpu": card, "picker": drawing(seed)}, cards, st.integers())


def on_cuda(model, *args, **options):
    if options.get("gpu", DEFAULT).has_warpgroups:
        options |= {"arch": "sm_90a", "device": standin.HOPPER}
    return check_on("host", model, *args, target="cuda", **options)


def randn(*shape, dtype):
    return torch.randn(shape).to(dtype)


class Gated(nn.Module):
    def __init__(self, depth, columns):
        super().__init__()
        self.plain, self.gate, self.up = (nn.Linear(depth, columns) for _ in range(3))

    def forward(self, x, y):
        return F.gelu(self.plain(x)), F.silu(self.gate(y)) * self.up(y)


@given(sizes, depths, sizes, dtypes, st.booleans(), gpus)
def test_any_linear(rows, depth, columns, dtype, dynamic, gpu):
    inputs, other = ([randn(n, rows, depth, dtype=dtype) for _ in range(2)] for n in (5, 2))
    options = {"dynamic": [(0,), (0,)], "other": other} if dynamic else {}
    module = on_cuda(Gated(depth, columns).to(dtype), *inputs, **gpu, **options)
    assert {"matmul", "persistent_matmul"} & set(kernels_of(module))


@given(st.tuples(sizes, depths, sizes), st.tuples(st.booleans(), st.booleans()), dtypes, gpus)
def test_any_batched_matmul_with_every_size_dynamic(shape, flips, dtype, gpu):
    def operands(rows, depth, columns):
        shapes = (rows, depth), (depth, columns)
        return [randn(2, *x[:: -1 if flip else 1], dtype=dtype) for x, flip in zip(shapes, flips)]

    def multiply(*pair):
        left, right = (x.mT if flip else x for x, flip in zip(pair, flips))
        return left @ right

    dynamic = [(1, 2), (1, 2)]
    on_cuda(multiply, *operands(20, 300, 24), dynamic=dynamic, other=operands(*shape), **gpu)


@given(st.integers(1, 4), st.sampled_from([576, 5, 40, 4100]), sizes, dtypes, st.booleans())
def test_any_matrix_by_vector(rows, depth, columns, dtype, quantized):
    model = Gated(depth, columns).to(dtype).requires_grad_(False)
    if quantized:
        on_int8_grid(model)
    inputs = [randn(rows, depth, dtype=dtype) for _ in range(2)]
    module = on_cuda(model, *inputs, quantize="int8-weights" if quantized else None)
    assert set(kernels_of(module)) <= {"matvec", "pack"}


def on_int8_grid(model):
    """So that quantizing the weights rounds nothing."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(torch.randint(-127, 128, layer.weight.shape) / 4096)
            layer.weight[:, 0] = 127 / 4096


@given(sizes, depths, sizes, dtypes, gpus)
def test_any_matmul_by_int8_weights(rows, depth, columns, dtype, gpu):
    model = nn.Linear(depth, columns).to(dtype).requires_grad_(False)
    on_int8_grid(model)
    on_cuda(model, randn(5, rows, depth, dtype=dtype), quantize="int8-weights", **gpu)


def test_dynamic_rows_take_the_kernel_that_suits_them():
    model, gpu = nn.Linear(512, 128).half(), TensorCoreGpu(multiprocessors=8)
    module = on_cuda(model, torch.randn(2, 512).half(), dynamic=[(0,)], gpu=gpu)
    ran = []
    for rows in (1, 2, 3, 32, 33, 64, 65, 128, 129, 256, 257, 1100):
        x = torch.randn(rows, 512).half()
        assert_close(module(x), model(x).detach())
        names = [launch["kernel"] for launch in standin.launches_of(module, x)]
        ran += [name for name in names if "splits" not in name]
    assert len(ran) == 12
    assert [name.partition("_")[0] for name in dict.fromkeys(ran)] == ["matvec", "matmul", "matmul"]


@given(
    st.sampled_from([2, 1, 3]),
    st.tuples(st.sampled_from([16, 3, 8, 20, 72]), st.sampled_from([24, 1, 7, 72])),
    st.tuples(st.sampled_from([3, 2, 5]), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)),
    st.sampled_from([1, 1, 3]),
    dtypes,
    st.booleans(),
    gpus,
)
def test_any_convolution(rank, channels, geometry, groups, dtype, dynamic, gpu):
    window, *others = geometry
    kind, side = getattr(nn, f"Conv{rank}d"), {1: 50, 2: 11, 3: 5}[rank]
    window = min(window, 2) if rank == 3 else window
    layer = kind(channels[0] * groups, channels[1] * groups, window, *others, groups)
    x, other = (
        randn(n, layer.in_channels, *range(side + n, side + n + rank), dtype=dtype) for n in (2, 1)
    )
    options = {"dynamic": [(0, *range(2, rank + 2))], "other": (other,)} if dynamic else {}
    module = on_cuda(nn.Sequential(layer, nn.ReLU()).to(dtype), x, **gpu, **options)
    assert "conv" in kernels_of(module)
    assert "pad" not in kernels_of(module)
    assert channels[0] > 4 or "pack" not in kernels_of(module)


@given(st.sampled_from([torch.int8, torch.uint8]), sizes, st.sampled_from([32, 3, 48, 130]), gpus)
def test_any_int8_layer(dtype, outputs, inputs, gpu):
    def within_a_step(ours, theirs):
        assert (ours.int() - theirs.int()).abs().max() <= 1
        assert (ours != theirs).float().mean() <= 0.02

    layers = nn.ModuleList(
        [
            Layer(F.linear, (outputs, inputs)),
            Layer(lambda *x: F.conv2d(*x, padding=1), (outputs, inputs, 3, 3)),
            Layer(lambda *x: F.conv2d(*x, padding=1, groups=inputs), (inputs, 1, 3, 3)),
        ]
    )

    def function(rows, row, image):
        results = layers[0](rows), layers[0](row), layers[1](image), layers[2](image)
        return torch.cat([x.flatten() for x in results])

    model = nn.Module()
    model.layers, model.forward = layers, function
    shapes = (37, inputs), (1, inputs), (1, inputs, 6, 7)
    module = on_cuda(model, *(integers(x, dtype) for x in shapes), **gpu, compare=within_a_step)
    assert {"matmul", "matvec", "conv", "depthwise"} <= set(kernels_of(module))


class Windows(nn.Module):
    def __init__(self, channels, multiplier, window, stride, dilation):
        super().__init__()
        self.geometry = window, stride, window // 2
        self.depthwise = nn.Conv2d(
            channels, channels * multiplier, *self.geometry, dilation, channels
        )

    def forward(self, x):
        largest = F.max_pool2d(x, *self.geometry, ceil_mode=True)
        mean = F.avg_pool2d(x, *self.geometry, count_include_pad=False)
        return self.depthwise(x).relu(), largest, mean


@given(
    st.sampled_from([16, 3, 10, 40]),
    st.sampled_from([1, 1, 2]),
    st.tuples(st.sampled_from([3, 2, 5, 9]), st.integers(1, 3), st.sampled_from([1, 1, 2])),
    dtypes,
    st.booleans(),
    st.sampled_from([1, 108]),
)
@example(16, 1, (9, 1, 2), torch.float32, False, 108)
@example(16, 1, (7, 1, 1), torch.float16, False, 1)
def test_any_window(channels, multiplier, geometry, dtype, dynamic, multiprocessors):
    x, other = randn(2, channels, 29, 31, dtype=dtype), randn(1, channels, 17, 19, dtype=dtype)
    options = {"dynamic": [(0, 2, 3)], "other": (other,)} if dynamic else {}
    model, gpu = (
        Windows(channels, multiplier, *geometry),
        TensorCoreGpu(multiprocessors=multiprocessors),
    )
    module = on_cuda(model.to(dtype), x, gpu=gpu, **options)
    assert {"depthwise", "pool"} <= set(kernels_of(module))


@given(
    st.tuples(st.sampled_from([70, 1, 1, 5, 130]), st.sampled_from([100, 2, 64, 300])),
    st.sampled_from([(64, 64), (8, 8), (20, 36), (128, 128), (96, 40)]),
    st.sampled_from(["causal", "none", "bool", "float", "keys"]),
    st.sampled_from([(4, 2), (2, 2), (3, 1)]),
    dtypes,
    st.booleans(),
    gpus,
)
def test_any_attention(lengths, features, masking, heads, dtype, dynamic, gpu):
    def operands(queries, keys):
        shapes = (heads[0], queries, features[0]), *((heads[1], keys, x) for x in features)
        mask = torch.randn(1 if masking == "keys" else queries, keys)
        mask = mask.to(dtype) if masking == "float" else mask > -0.5
        return [*(randn(2, *shape, dtype=dtype) for shape in shapes), mask]

    def attend(q, k, v, mask):
        mask = None if masking in ("causal", "none") else mask
        heads = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=masking == "causal", enable_gqa=True
        )
        return heads.transpose(1, 2).flatten(2)

    queries, keys = lengths
    other = operands(queries + 3 * (queries > 1), keys + 131)
    options = {"dynamic": [(2,), (2,), (2,), (0, 1)], "other": other} if dynamic else {}
    module = on_cuda(attend, *operands(queries, keys), **gpu, **options)
    assert {"attention", "decode_attention"} & set(kernels_of(module))
    assert "softmax" not in kernels_of(module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_to_nothing_and_to_nan(dtype):
    q, k, v = randn(3, 1, 2, 300, 32, dtype=dtype)
    mask = torch.zeros(5, 300, dtype=dtype)
    mask[0], mask[1, :200], mask[2], mask[3, 150] = -math.inf, -math.inf, -6e4, math.nan
    mask[4] = torch.finfo(dtype).min

    def attend(q, k, v, mask):
        each = [
            F.scaled_dot_product_attention(q[:, :, i, None], k, v, mask[i, None]) for i in range(5)
        ]
        return F.scaled_dot_product_attention(q[:, :, :5], k, v, mask), torch.cat(each, 2)

    module = on_cuda(attend, q * 0, k, v, mask)
    assert "attention_splits" in kernels_of(module)


def test_heads_too_wide_for_a_block_become_matmuls():
    module = on_cuda(F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 9, 520))
    assert {"matmul", "softmax"} <= set(kernels_of(module))


@given(sizes, sizes, depths, st.sampled_from([1, 2, 0, 3, 1.5, math.inf]), st.booleans(), gpus)
def test_any_distance(rows, columns, depth, p, dynamic, gpu):
    def distances(x, y):
        return torch.cdist(x, y, p, "donot_use_mm_for_euclid_dist"), F.pdist(x[0], p)

    x, y, other = (torch.randn(2, n, depth).round() for n in (rows + 1, columns, rows + 40))
    options = {"dynamic": [(1,), ()], "other": (other, y)} if dynamic else {}
    module = on_cuda(distances, x, y, **gpu, **options)
    assert {"cdist", "pdist"} <= set(kernels_of(module))


@given(
    st.lists(st.sampled_from([8, 1, 2, 7, 44, 300]), min_size=2, max_size=2),
    st.sets(st.integers(0, 2), min_size=1),
    dtypes,
    st.booleans(),
)
def test_any_reduction(shape, axes, dtype, dynamic):
    def reduce(x, y):
        centred = x - x.amax(list(axes), keepdim=True)
        return centred, x.mean(list(axes)), (x > 0).sum(list(axes)), (x * y).softmax(max(axes))

    def inputs(*shape):
        return randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)

    other = inputs(3, *(size + 3 * (size > 1) for size in shape))
    options = {"dynamic": [(0, 1, 2), (0,)], "other": other} if dynamic else {}
    on_cuda(reduce, *inputs(4, *shape), **options)


class Norms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rms, self.layer, self.group = (
            nn.RMSNorm(width),
            nn.LayerNorm(width),
            nn.GroupNorm(2, 6),
        )

    def forward(self, x):
        return self.rms(x), self.layer(x + 3), self.group(x), x.renorm(2, 1, 1), x.log_softmax(-1)


@given(st.sampled_from([768, 5, 100, 4098, 40000]), dtypes)
def test_any_norm(width, dtype):
    on_cuda(randomized(Norms(width)).to(dtype), randn(1, 6, width, dtype=dtype))


@given(
    st.lists(st.sampled_from([8, 1, 3, 6, 12, 32]), min_size=4, max_size=4),
    st.permutations(range(4)),
    st.sampled_from([torch.float32, torch.float16, torch.int8, torch.bool, torch.int64]),
    st.integers(2, 3),
    st.booleans(),
)
def test_any_copy(shape, order, dtype, factor, dynamic):
    def copies(x, y):
        moved = x.permute(order).contiguous()
        shuffled = F.pixel_shuffle(y, factor)
        joined = torch.cat([y, y[:, 1:], y, y[:, :1], y], 1)
        return (
            moved,
            x[:, :, ::2].contiguous(),
            shuffled,
            joined,
            F.pixel_unshuffle(shuffled + shuffled, factor),
        )

    def inputs(more):
        sizes = [size + more * (size > 1) for size in shape]
        shapes = sizes, (2, factor**2, *sizes[2:])
        return [torch.randint(-99, 99, x).clamp(min=0).to(dtype) for x in shapes]

    options = {"dynamic": [range(4), (2, 3)], "other": inputs(1)} if dynamic else {}
    on_cuda(copies, *inputs(0), **options)


@given(st.lists(st.sampled_from([8, 1, 3, 20]), min_size=3, max_size=3), dtypes, st.booleans())
def test_any_elementwise_map(shape, dtype, dynamic):
    def formulas(x, row, column, positions):
        counted = x * row + column + torch.arange(x.size(-1))
        picked = x.transpose(0, 2)[positions] > 0
        return counted, torch.where(x > row, x, column).tanh(), picked, x[..., 1:] * 2

    def inputs(a, b, c):
        floats = (randn(*x, dtype=dtype) for x in ((a, b, c), (c,), (b, 1)))
        return *floats, torch.randint(c, (5,))

    other = inputs(*(size + 5 * (size > 1) for size in shape))
    options = {"dynamic": [range(3), (0,), (0,), ()], "other": other} if dynamic else {}
    on_cuda(formulas, *inputs(*shape), **options)


def test_scans_sorts_and_searches():
    check_each_kind(target="cuda")
