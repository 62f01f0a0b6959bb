import itertools

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_matches, build, check, randomized, slow
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

SQUARES = [lambda x: x * x, torch.square, lambda x: x.pow(2)]
SCALINGS = [
    lambda x, v: x * torch.rsqrt(v + 1e-6),
    lambda x, v: (1e-6 + v).pow(-0.5) * x,
    lambda x, v: x / torch.sqrt(v + 1e-6),
    lambda x, v: x * (1 / torch.sqrt(v + 1e-6)),
]
WEIGHTINGS = [
    lambda y, w: y.to(w.dtype),
    lambda y, w: w * y.to(w.dtype),
    lambda y, w: (y * (1 + w.float())).to(w.dtype),
]


def outlined(module):
    return module.info["rewrites"].get("outline-rms-norm", 0)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
def test_every_spelling_is_one_dispatch(dtype, portable):
    spellings = list(itertools.product(SQUARES, SCALINGS, WEIGHTINGS))

    def norms(w, *inputs):
        wide = (x.float() for x in inputs)
        return [
            weigh(scale(x, square(x).mean(-1, keepdim=True)), w)
            for x, (square, scale, weigh) in zip(wide, spellings)
        ]

    module = check(
        norms,
        torch.randn(40).to(dtype),
        *torch.randn(len(spellings), 3, 40).to(dtype),
        portable=portable,
    )
    assert outlined(module) == module.info["dispatches"] == len(spellings)


def test_t5_scales_the_input_before_its_cast():
    def norm(x, w):
        return w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(w.dtype)

    module = check(norm, torch.randn(3, 40).half(), torch.randn(40).half())
    assert outlined(module) == module.info["dispatches"] == 1


def test_look_alikes_are_not_counted():
    def norms(x):
        return (
            x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
            x * torch.rsqrt(x.pow(3).mean(-1, keepdim=True) + 1e-6),
            x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        )

    assert outlined(check(norms, torch.rand(8, 8))) == 0


def test_f16_does_not_overflow():
    x = torch.full((8,), 300, dtype=torch.float16)
    assert torch.equal(build(nn.RMSNorm(8).half(), x)(x), torch.ones_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_unset_epsilon_is_that_of_f32(dtype):
    check(nn.RMSNorm(8).to(dtype), torch.stack([torch.zeros(8), 1e-4 * torch.rand(8)]).to(dtype))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_several_axes_and_a_narrower_weight(dtype):
    check(randomized(nn.RMSNorm((4, 5))).to(dtype), torch.randn(3, 4, 5))


@pytest.mark.parametrize("portable", [False, True])
def test_the_residual_and_the_consumers_join_the_dispatch(portable):
    def block(x, residual, w):
        total = x + residual
        return F.silu(F.rms_norm(total, (48,), w)) * 2, total

    rows = {0: Dim("rows")}
    module = check(
        block,
        *torch.randn(2, 5, 48),
        torch.randn(48),
        dynamic=(rows, rows, None),
        portable=portable,
    )
    assert module.info["dispatches"] == 1
    for count in (0, 1, 33):
        assert_matches(module, block, *torch.randn(2, count, 48), torch.randn(48))


def gradients(x, w, upstream, frozen=False):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_(not frozen)
    with torch.enable_grad():
        return torch.autograd.grad(
            F.rms_norm(x, w.shape, w, 1e-6), [x] if frozen else [x, w], upstream
        )


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_traced_backward_takes_at_most_two_dispatches(frozen, portable):
    inputs = torch.randn(2, 7, 48), torch.randn(48), torch.randn(2, 7, 48)
    traced = make_fx(lambda x, w, upstream: gradients(x, w, upstream, frozen))(*inputs)
    # The graph holds the forward pass too. With a frozen weight, that joins the one dispatch.
    assert check(traced, *inputs, portable=portable).info["dispatches"] == (1 if frozen else 1 + 2)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_fused_backward(frozen, portable):
    def backward(x, w, upstream, inverse):
        results = torch.ops.aten._fused_rms_norm_backward(
            upstream, x, w.shape, inverse, w, [True, not frozen]
        )
        return results[: 2 - frozen]

    x, w, upstream = torch.randn(2, 7, 48), torch.randn(48), torch.randn(2, 7, 48)
    inverse = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    module = build(backward, x, w, upstream, inverse, portable=portable)
    assert module.info["dispatches"] == 2 - frozen
    torch.testing.assert_close(module(x, w, upstream, inverse), gradients(x, w, upstream, frozen))
