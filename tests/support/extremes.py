"""Checks on very large angles and very small numbers, which every target must pass."""

import math

import torch
from torch import nn

from support.helpers import Function, build, check


def angles(dtype):
    decades = math.log10(torch.finfo(dtype).max)
    sizes = 10 ** (torch.rand(4000, dtype=torch.float64) * (decades + 3) - 3)
    right_angles = torch.arange(1000, dtype=torch.float64) * (math.pi / 2)
    ends = torch.tensor([0, -0.0, math.inf, math.nan, torch.finfo(dtype).max], dtype=dtype)
    return torch.cat([(sizes * torch.randn(4000).sign()).to(dtype), right_angles.to(dtype), ends])


def check_sines(*dtypes, **options):
    def sines(*inputs):
        return [function(x) for x in inputs for function in (torch.sin, torch.cos, torch.tan)]

    inputs = [angles(dtype) for dtype in dtypes]
    exact = sines(*(x.double() for x in inputs))
    for found, expected in zip(build(sines, *inputs, **options)(*inputs), exact):
        limit = 4 * torch.finfo(found.dtype).eps
        torch.testing.assert_close(found.double(), expected, rtol=limit, atol=0, equal_nan=True)


def on_subnormals(x, wide, layer):
    far = torch.tensor([0, -95.0]) + x[0, :2]
    plain = x.log(), x > 0, x / x.sum(), x.nonzero(), wide.log(), far.exp().log()
    # Fused into a product's kernel, before it and after it.
    return *plain, far.softmax(0).log(), layer(x.log()), layer(x * 0 + 1) * (x > 0)


def check_subnormals(**options):
    model = Function(lambda *inputs: on_subnormals(*inputs, model.layer))
    model.layer = nn.Linear(32, 32)
    check(
        model,
        (torch.rand(200, 32) + 1) * 1e-39,
        torch.full((4,), 1e-310, dtype=torch.float64),
        **options,
    )
