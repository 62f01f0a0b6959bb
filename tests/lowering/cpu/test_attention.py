"""Attention that is written out by hand, and the keys that a mask hides."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.machines import check_on, kernels_of

LOWEST = torch.finfo(torch.float32).min
SCORES = {
    "plain": lambda s, bias: s,
    "scaled": lambda s, bias: s / 3.0,
    "biased": lambda s, bias: s * 0.3 + bias,
    "filled": lambda s, bias: s.masked_fill(bias.tril() == 0, -torch.inf),
    "lowest": lambda s, bias: s + (bias.triu(3) != 0) * LOWEST,
    "capped": lambda s, bias: (s / 5).tanh() * 5 + bias[:1],
    "hidden_rows": lambda s, bias: s + torch.where(bias[:, :1] > 0, -torch.inf, bias),
}


@drawn(
    st.sampled_from([(49, 49), (1, 70), (150, 290)]),
    st.sampled_from([(32, 32), (5, 19)]),
    st.sampled_from(list(SCORES)),
    st.sampled_from(["matmul", "scaled query", "bmm", "shared keys"]),
    st.booleans(),
    machines=["avx2", "avx512"],
    rewrite="fuse-attention",
)
def test_any_attention_by_hand(lengths, features, scores, spelling, dynamic):
    def make(queries, keys):
        heads = 1 if spelling == "shared keys" else 3
        operands = [(2, 3, queries, features[0]), *((2, heads, keys, size) for size in features)]
        return tuple(torch.randn(shape) for shape in (*operands, (queries, keys)))

    def attend(query, key, value, bias):
        if spelling == "bmm":
            products = torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT).unflatten(0, (2, 3))
            weights = SCORES[scores](products, bias).softmax(-1)
            return torch.bmm(weights.flatten(0, 1), value.flatten(0, 1))
        query = query * 0.25 if spelling == "scaled query" else query
        return SCORES[scores](query @ key.mT, bias).softmax(-1) @ value

    sizes = ([(), (2,), (2,), (1,)], make(lengths[0], lengths[1] + 131)) if dynamic else ()
    return Case(attend, make(*lengths), *sizes)


@pytest.mark.parametrize("hiding", [-torch.inf, LOWEST])
def test_skipping_hidden_keys_changes_nothing(hiding):
    def attend(query, key, value, mask):
        return (query @ key.mT * 0.25 + mask).softmax(-1) @ value

    inputs = [torch.randn(5, length, 16) for length in (70, 400, 400)]
    mask = torch.full((5, 70, 400), hiding)
    mask[:, :, 150:170] = 0
    mask[1, 20] = hiding  # Eager gives NaN for -∞, and the mean of all values otherwise.
    for head, operand in enumerate(inputs[1:], 2):
        operand[head, 399, 3] = torch.nan
    mask[4, 33, 398] = torch.nan
    assert "attention" in kernels_of(check_on("avx2", attend, *inputs, mask))


def test_a_window_of_keys_in_the_fused_op():
    inputs = [torch.randn(2, 300, 24) for _ in "qkv"]
    window = torch.ones(300, 300, dtype=torch.bool).tril().triu(-40)
    check_on("avx2", F.scaled_dot_product_attention, *inputs, window)


def test_weights_that_are_returned_are_stored():
    def attend(query, key, value):
        return (weights := (query @ key.mT).softmax(-1)) @ value, weights

    module = check_on("avx2", attend, *(torch.randn(2, 9, 8) for _ in "qkv"))
    assert "softmax" in kernels_of(module)
