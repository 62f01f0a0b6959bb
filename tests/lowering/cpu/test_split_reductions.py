"""Statistics across the pixels of a channels-last tensor."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import assert_close, build

STATISTICS = {
    "group_norm": lambda x: F.silu(F.group_norm(x.movedim(-1, 1), 6)).movedim(1, -1),
    "moments": lambda x: torch.var_mean(_groups(x), _axes(x)),
    "extremes": lambda x: (_groups(x) - _groups(x).amin(_axes(x), True)).sum(-1) * 2,
    "by_hand": lambda x: _standardized(_groups(x), _axes(x)),
}


def _groups(x):
    return x.unflatten(-1, (6, -1))


def _axes(x):
    return (*range(1, x.dim() - 1), -1)


def _standardized(x, axes):
    centred = x - x.mean(axes, True)
    return centred * (centred.square().mean(axes, True) + 1e-5).rsqrt()


@drawn(
    st.sampled_from(list(STATISTICS)),
    st.sampled_from([(19, 23), (512,), (397,), (3, 9, 17)]),
    st.sampled_from([12, 30, 96]),
    st.booleans(),
    machines=["avx2", "avx512"],
)
def test_any_statistic(name, space, channels, dynamic):
    other = torch.randn(3, *(size // 2 + 1 for size in space), channels)
    sizes = ([range(len(space) + 1)], (other,)) if dynamic else ()
    return Case(STATISTICS[name], (torch.randn(2, *space, channels) + 3,), *sizes)


def test_a_large_mean_or_an_outlier_costs_no_accuracy():
    def norms(x):
        planes = x.movedim(-1, 1)
        return [F.group_norm(planes, 6).movedim(1, -1), F.instance_norm(planes).movedim(1, -1)]

    x = torch.randn(4, 80, 96, 36)
    x[0] += 1e4
    x[1, :, 0] = 1e3
    x[2, 5, 5, 0] = torch.inf
    x[3] = 0.1
    module = build(norms, x)
    assert module.info["rewrites"]["split-reductions"] == 2
    assert_close(module(x), [exact.float() for exact in norms(x.double().contiguous())])
