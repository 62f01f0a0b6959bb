"""Scans, sorts, selections and searches, at lengths on both sides of each change of method."""

import pytest
import torch
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.gpus import require_vulkan
from support.helpers import check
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
