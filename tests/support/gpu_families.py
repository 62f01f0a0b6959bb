"""Cases for the kernel families that every GPU has, and ways to run all of their schedules."""

import math

import torch
import torch.nn.functional as F
from torch import nn, randn

from support.catalog import at_sizes
from support.drawn_cases import Case, check_every_schedule, check_together
from support.machines import kernels_of
from support.pickers import InTurn
from support.quantization import Gated, Quantizable


def one_query():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q.sin(), k, v, mask, enable_gqa=True)

    return Case(attend, (randn(1, 4, 1, 20), *randn(2, 1, 2, 400, 20), randn(4, 1, 400) > 0.5))


FAMILIES = {
    "decode_attention": one_query,
    "long_rows": lambda: Case(lambda x: x.softmax(-1), (randn(9, 20001),)),
    "gemv": lambda: Case(nn.Sequential(nn.RMSNorm(72), nn.Linear(72, 19)), (randn(2, 72),)),
}


def check_family(family, **options):
    check_every_schedule(family, FAMILIES[family], **options)


def check_int4_schedules(family, rows, count, **options):
    """Each of `count` cases has two layers."""
    picker = InTurn(family)
    cases = [Case(Gated(160, 96, 70), (randn(rows, 160),)) for _ in range(count)]
    Quantizable(cases, "int4-weights").check(picker=picker, **options)
    assert set(picker.listed) <= set(picker.picked)


def by_hand(dtype):
    def attend(q, k, v, mask):
        return [(x @ k.mT / 8 + mask[: x.size(2)]).softmax(-1) @ v for x in (q, q[:, :, :1])]

    mask = torch.zeros(70, 70)
    mask[0], mask[1, :40] = -math.inf, -math.inf
    return Case(attend, tuple(x.to(dtype) for x in (*randn(3, 1, 2, 70, 24), mask)))


def scatters(count, width, height, dtype):
    def scatter(x, rows, new):
        spread, starts = rows[:, None].expand_as(new), torch.tensor([0, 3, 3, 40])
        bags = F.embedding_bag(rows, x.float(), starts, mode="sum")
        padded = F.embedding_bag(rows, x.float(), starts, mode="max", padding_idx=0)
        largest = x.scatter_reduce(0, spread, new, "amax")
        return x.index_add(0, rows, new * 2), x.index_copy(0, rows, new), largest, bags, padded

    def inputs(n):
        values = (torch.randint(-3, 4, (x, width)).to(dtype) for x in (height, n))
        return next(values), torch.randint(height, (n,)), next(values)

    return Case(scatter, inputs(count), [(), (0,), (0,)], inputs(count // 3 + 41))


def check_parallel_kernels(**options):
    """What was once one thread's or one block's work, and attention that is written out."""

    def reduce(x, image):
        return F.layer_norm(x + 9, x.shape[-1:]), x.amax(), (x > 0).sum(1), image.mean((0, 1))

    cases = [
        scatters(1100, 3, 37, torch.float32),
        Case(lambda x: x.histc(20, -2, 2), (randn(2100),)),
        at_sizes(reduce, lambda n: (randn(2, n), randn(n // 100, 100, 3)), 60_000, 301),
        by_hand(torch.float32),
        by_hand(torch.float16),
    ]
    (module,) = check_together(cases, [options | {"picker": None}])
    kernels = kernels_of(module)
    assert {"attention", "decode_attention", "sort"} <= set(kernels)
    assert "softmax" not in kernels
    assert kernels.count("layer_norm") == 3
