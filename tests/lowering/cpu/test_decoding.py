"""The kernels of a decoder's step: attention for one query, and maps that take no dispatch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.machines import check_on, kernels_of

DECODE_ATTENTION = "attention for one query"
MASKS = {
    "none": lambda bias: None,
    "added": lambda bias: bias,
    "shared": lambda bias: bias[:1, :1] > -0.5,
    "hidden heads": lambda bias: (bias > 0) & (bias[..., :1] > 0),
    "lowest": lambda bias: (bias[..., :1] > 0) * torch.finfo(torch.float32).min + bias,
}


@drawn(
    st.sampled_from([(1, 3, 3), (2, 2, 1), (1, 1, 7), (1, 1, 20), (3, 5, 2)]),
    st.sampled_from([2, 31, 64, 333]),
    st.sampled_from([(64, 64), (5, 19), (80, 1), (136, 136)]),
    st.sampled_from(list(MASKS)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.booleans(),
    machines=["avx2", "avx512", "neon"],
    kernel=DECODE_ATTENTION,
)
def test_any_attention_for_one_query(heads, keys, features, mask, stored, dynamic):
    batch, groups, sharers = heads

    def make(keys):
        query, bias = (torch.randn(batch, groups * sharers, 1, x) for x in (features[0], keys))
        return query, *(torch.randn(batch, groups, keys, x).to(stored) for x in features), bias

    def attend(query, key, value, bias):
        operands = query.sin(), key.float(), value.float()
        return F.scaled_dot_product_attention(*operands, MASKS[mask](bias), enable_gqa=True)

    sizes = ([(), (2,), (2,), (3,)], make(keys * 3 + 1)) if dynamic else ()
    return Case(attend, make(keys), *sizes)


def test_what_is_not_finite_spoils_only_its_own_head():
    query, key, value = (torch.randn(6, length, 16) for length in (1, 150, 150))
    mask = torch.zeros(6, 1, 150)
    key[0, 149, 3] = value[1, 70, 5] = mask[2, 0, 0] = torch.nan
    mask[3, 0, 100], mask[4] = torch.inf, -torch.inf

    def attend(query, key, value, mask):
        return (query @ key.mT + mask).softmax(-1) @ value

    assert DECODE_ATTENTION in kernels_of(check_on("avx2", attend, query, key, value, mask))


BEFORE = {
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(-1),
    "turn": lambda x: x * 0.6 + torch.cat([-x[:, 3:], x[:, :3]], -1) * 0.8,
    "half": lambda x: x.cos().bfloat16().float(),
    "mean": lambda x: (x * torch.arange(5.0)[:, None]).sin().mean(0, keepdim=True),
}


@drawn(st.sampled_from(list(BEFORE)), st.sampled_from([7, 64, 577]), st.sampled_from([3, 2000]))
def test_any_map_before_one_row(before, depth, columns):
    weight = torch.randn(depth, columns)
    return Case(lambda x: BEFORE[before](x) @ weight, (torch.randn(1, depth),))


@pytest.mark.parametrize(
    ("shape", "returns_it", "kernels"),
    [((1, 96), False, 1), ((1, 96), True, 2), ((2, 96), False, 2), ((1, 9000), False, 2)],
)
def test_only_a_small_norm_with_no_other_use_takes_no_dispatch(shape, returns_it, kernels):
    weight = torch.randn(shape[1], 20)

    def model(x):
        return ((y := BEFORE["rms_norm"](x)) @ weight, y if returns_it else x)

    assert len(kernels_of(check_on("avx2", model, torch.randn(shape)))) == kernels


def test_an_update_is_computed_before_its_scatter_overwrites_what_it_reads():
    def model(table, rows):
        table = table * 2
        return table.index_copy(0, rows, table[:3].flip(0).cos())

    check_on("avx2", model, torch.randn(5, 700), torch.tensor([0, 1, 2]))
