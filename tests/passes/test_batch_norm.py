import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import assert_close, assert_matches, build, check, randomized, slow
from torch import nn

import torchkiln


def folds(module):
    return module.info["rewrites"].get("fold-batch-norm", 0)


@drawn(
    st.sampled_from([1, 2, 3]),
    st.booleans(),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
    st.booleans(),
    machines=["host"],
    rewrite="fold-batch-norm",
)
def test_folds_into_any_convolution(rank, transposed, groups, bias, affine):
    conv = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(4, 8, 3, groups=groups, bias=bias)
    model = randomized(nn.Sequential(conv, getattr(nn, f"BatchNorm{rank}d")(8, affine=affine)))
    return Case(model, (torch.randn(2, 4, *[6] * rank),))


def test_folds_along_the_right_axis_of_a_grouped_transposed_convolution():
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6))
    assert folds(check(randomized(model), torch.randn(1, 4, 5, 5))) == 1


@pytest.mark.parametrize(("shape", "count"), [((2, 3), 1), ((2, 4, 3), 0)])
def test_folds_into_a_linear_only_along_its_axis(shape, count):
    model = randomized(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    assert folds(check(model, torch.randn(shape))) == count


class Shared(nn.Module):
    def __init__(self, calls_twice):
        super().__init__()
        self.conv, self.norm, self.calls_twice = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), calls_twice

    def forward(self, x):
        y = self.conv(x)
        return self.norm(y), self.conv(x * 2) if self.calls_twice else y.relu()


@pytest.mark.parametrize("calls_twice", [True, False])
def test_a_shared_weight_or_output_is_left_as_it_was(calls_twice):
    model = randomized(Shared(calls_twice))
    weight = model.conv.weight.clone()
    assert folds(check(model, torch.randn(1, 3, 8, 8))) == calls_twice
    assert torch.equal(model.conv.weight, weight)


def test_batch_statistics_are_not_folded():
    model = randomized(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, track_running_stats=False))
    )
    assert folds(check(model, torch.randn(2, 3, 8, 8))) == 0


@pytest.mark.parametrize(
    "kind", [nn.BatchNorm2d, lambda n: nn.InstanceNorm2d(n, track_running_stats=True)]
)
def test_training_advances_the_running_statistics(kind):
    class Revealing(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = kind(3)

        def forward(self, x):
            return self.norm(x), self.norm.running_mean + 0, self.norm.running_var + 0

    model = randomized(Revealing()).train()
    module = torchkiln.compile(model, (torch.randn(4, 3, 5, 5),))
    for _ in range(3):
        assert_matches(module, model, torch.randn(4, 3, 5, 5) + 1)


def test_training_has_one_output():
    x = torch.randn(4, 3)
    assert isinstance(build(nn.BatchNorm1d(3), x)(x), torch.Tensor)


def test_f16_input_with_a_variance_past_its_range():
    model = nn.BatchNorm1d(1).eval()
    model.running_var.fill_(1e5)
    x = torch.full((1, 1), 1000, dtype=torch.float16)
    assert_close(build(model, x)(x), torch.full((1, 1), 3.162, dtype=torch.float16), 1e-3)


@pytest.mark.parametrize("rank", [2, slow(3), slow(4), 5])
def test_run_time_statistics(rank):
    def norms(x, mean, variance, scale):
        return F.batch_norm(x, mean, variance, scale), F.batch_norm(x, mean, variance, None, scale)

    check(
        norms,
        torch.randn(2, 3, *[4] * (rank - 2)),
        torch.randn(3),
        torch.rand(3) + 0.1,
        torch.randn(3),
    )
