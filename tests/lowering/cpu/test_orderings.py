"""Scans, sorts, selections and searches, at lengths on both sides of each change of method."""

import pytest
import torch
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.gpus import require_vulkan
from support.helpers import assert_close, check
from support.machines import check_on, kernels_of
from support.orderings import DTYPES, ORDERS, SCANS, check_each_kind, values


def case(function, length, axis, dtype, has_specials, dynamic):
    x, other = (values(n, axis, dtype, has_specials) for n in (length, 3 * length + 1100))
    return Case(lambda x: function(x, axis), (x,), *([(axis,)], (other,)) if dynamic else ())


shapes = (st.sampled_from([700, 5, 64, 65, 1024, 20000]), st.sampled_from([1, 0]))
kinds = (st.sampled_from(DTYPES), st.booleans(), st.booleans())


@drawn(st.sampled_from(list(SCANS)), *shapes, *kinds, machines=["host"])
def test_any_scan(name, *rest):
    return case(SCANS[name], *rest)


@drawn(st.sampled_from(list(ORDERS)), *shapes, *kinds, machines=["host"], kernel="sort")
def test_any_order(name, *rest):
    return case(ORDERS[name], *rest)


@pytest.mark.slow
def test_each_kind_in_the_portable_lowering():
    check_each_kind(portable=True)


@pytest.mark.slow
def test_each_kind_on_vulkan():
    require_vulkan()
    check_each_kind(target="vulkan")


def test_a_million_elements():
    def model(x, mask):
        filled = x.masked_scatter(mask, x.flip(0))
        return x.cumsum(0), x.cummax(0), filled, x.sort(stable=True), x.topk(5), x.median()

    x = torch.randperm(1_000_003).float() - 500_000
    assert "sort" in kernels_of(check(model, x, x > 0))


def test_a_product_stays_zero_where_later_factors_overflow():
    x = torch.full((2, 400), 9.0)
    x[:, 0], x[1, 300] = 0, torch.inf
    check(lambda x: x.cumprod(1), x)


@drawn(st.sampled_from([3, 25, 29, 31, 126]), st.integers(0, 99), machines=["avx2", "avx512"])
def test_a_product_overflows_and_vanishes_where_eagers_does(exponent, seed):
    """Its exponent wanders in and out of the range of f64, in which eager multiplies."""
    chance = torch.Generator().manual_seed(seed)
    ups, starts = (torch.randint(1, most, (24, 1), generator=chance) for most in (45, 16))
    ups = ups + (1000 // exponent - 20)
    at = torch.arange(2 * int(ups.max()) + 40) - starts
    steps = ((at >= 0) & (at < ups)).int() - ((at >= ups) & (at < 2 * ups)).int()
    x = torch.cat([steps, -steps]).mul(exponent).float().exp2()

    def exactly(ours, theirs):
        assert torch.equal(ours, theirs)

    return Case(lambda x: x.cumprod(1), (x,), None, None, exactly)


def test_searches():
    def model(edges, x):
        ordered, sorter = edges.sort(stable=True)
        return (
            torch.searchsorted(ordered, x),
            torch.searchsorted(ordered[0], x, right=True, out_int32=True),
            torch.searchsorted(edges, x, sorter=sorter),
        )

    def make(length):
        edges, x = (
            torch.randint(-9, 9, (3, length)).float(),
            torch.randint(-11, 11, (3, 20)).float(),
        )
        edges[1, 0] = x[:, 0] = torch.nan
        return edges, x

    check_on("host", model, *make(32), dynamic=[(1,), ()], other=make(301))


@drawn(
    st.sampled_from([(1, 7), (3, 12), (8, 131), (16, 1000)]),
    st.sampled_from([torch.float32, torch.float16, torch.int32, torch.uint8]),
    st.booleans(),
    st.booleans(),
    machines=["avx2", "avx512"],
    rewrite="select-top-k",
)
def test_any_few_ranks(sizes, dtype, largest, dynamic):
    count, length = sizes
    x = (torch.randn(5, length) * 3).to(dtype)  # With many ties, where the first must win.
    if dtype.is_floating_point:
        x[0, 3], x[1, 2], x[2, 5], x[3, :4] = torch.nan, torch.inf, -torch.inf, -0.0

    def stable(ours, _):
        values, positions = x.sort(descending=largest, stable=True)
        assert_close(ours, (values[:, :count], positions[:, :count]))

    return Case(lambda x: x.topk(count, largest=largest), (x,), dynamic and [(0,)], None, stable)
