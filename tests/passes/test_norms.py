import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, assert_matches, build, check, randomized, slow
from torch import nn
from torch.export import Dim

from torchkiln.common.errors import KilnError

both_lowerings = pytest.mark.parametrize("portable", [False, True])
each_float_and_lowering = pytest.mark.parametrize(
    ("dtype", "portable"),
    [
        (torch.float32, False),
        (torch.bfloat16, False),
        (torch.float16, True),
        slow(torch.float32, True),
        slow(torch.float16, False),
        slow(torch.bfloat16, True),
    ],
)


def test_layer_norm_at_a_large_mean():
    x = torch.arange(40000.0, 40004.0)
    assert_close(build(nn.LayerNorm(4), x)(x), torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416]))


@both_lowerings
@pytest.mark.parametrize(
    "norm", [lambda x: F.layer_norm(x, (16, 48)), lambda x: F.group_norm(x, 2)]
)
def test_a_large_mean_costs_no_more_accuracy_than_in_eager(norm, portable):
    x = torch.randn(3, 8, 16, 48) + 1e4
    ours, exact = build(norm, x, portable=portable)(x), norm(x.double())
    assert (ours - exact).abs().max() <= 2 * (norm(x) - exact).abs().max()


@each_float_and_lowering
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GroupNorm(2, 6),
        lambda: nn.InstanceNorm2d(6, affine=True),
        lambda: nn.Softmax(3),
        lambda: nn.LogSoftmax(1),
    ],
    ids=["group", "instance", "softmax", "log_softmax"],
)
def test_one_dispatch_at_any_size(make, dtype, portable):
    model = randomized(make()).to(dtype)
    axes = dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    module = check(model, torch.randn(2, 6, 5, 7).to(dtype), dynamic=(axes,), portable=portable)
    assert module.info["dispatches"] == 1
    for shape in ((0, 6, 3, 3), (1, 6, 1, 70), (3, 6, 9, 1)):
        x = torch.randn(shape).to(dtype)
        x.view(-1)[-1:] = torch.nan
        if len(x) or not isinstance(model, nn.InstanceNorm2d):  # Eager's takes no empty batch.
            assert_matches(module, model, x)


@both_lowerings
def test_the_mean_and_inverse_deviation_are_real(portable):
    def norms(x):
        return torch.native_layer_norm(x, (20,), None, None, 1e-5), torch.native_group_norm(
            x, None, None, 2, 6, 20, 3, 1e-5
        )

    assert check(norms, torch.randn(2, 6, 20) + 3, portable=portable).info["dispatches"] == 2


def test_group_norm_stays_channels_last_between_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 1, 3))
    assert check(randomized(model), torch.randn(2, 3, 12, 12)).info["dispatches"] == 3


@both_lowerings
def test_softmax_takes_in_its_scale_and_mask(portable):
    def scores(x, mask):
        return (x * 0.125).masked_fill(mask, -torch.inf).softmax(-1, torch.float32)

    mask = torch.rand(5, 37) > 0.7
    mask[0] = True  # That row is NaN.
    assert (
        check(scores, torch.randn(2, 5, 37).half(), mask, portable=portable).info["dispatches"] == 1
    )


@both_lowerings
def test_softmax_of_a_scalar_and_of_nothing(portable):
    check(
        lambda x, y: (x.softmax(0), x.log_softmax(-1), y.softmax(1)),
        torch.tensor(3.0),
        torch.ones(2, 0),
        portable=portable,
    )


@both_lowerings
def test_renorm(portable):
    x = torch.tensor([[3, 4], [0, 0], [0.3, 0.4]])
    module = build(lambda x: x.renorm(2, 0, 1), x, portable=portable)
    assert_close(module(x), torch.tensor([[0.6, 0.8], [0, 0], [0.3, 0.4]]))
    assert module.info["dispatches"] == 1


@each_float_and_lowering
def test_renorm_for_any_power_axis_and_size(dtype, portable):
    def renorms(x):
        return [x.renorm(p, axis, 2.5) for p, axis in ((0.5, 0), (1, 1), (3.3, 2), (torch.inf, -2))]

    axes = dict.fromkeys(range(3), Dim.DYNAMIC)
    module = check(renorms, torch.randn(3, 4, 5).to(dtype), dynamic=(axes,), portable=portable)
    for shape in ((1, 1, 40), (7, 3, 1)):
        assert_matches(module, renorms, torch.randn(shape).to(dtype))
    with pytest.raises(KilnError, match="size 0"):  # As eager does.
        module(torch.ones(0, 2, 2, dtype=dtype))
