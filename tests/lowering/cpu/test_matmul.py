import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.machines import check_on, each_machine
from torch import nn

sizes = st.sampled_from([13, 1, 2, 7, 64, 97, 300, 1031])
dtypes = st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16])


@drawn(sizes, sizes, sizes, dtypes, st.booleans(), kernel="matmul")
def test_any_linear(rows, depth, columns, dtype, dynamic):
    model = nn.Sequential(nn.Linear(depth, columns), nn.GELU()).to(dtype)
    x, other = (torch.randn(batch, rows, depth).to(dtype) for batch in (2, 5))
    return Case(model, (x,), dynamic and [(0,)], dynamic and (other,))


@drawn(st.integers(16, 160), st.integers(65, 200), st.booleans(), machines=["avx2", "avx512"])
def test_any_shallow_product_finished_from_registers(depth, columns, dynamic):
    weight, bias = torch.randn(2 * columns, depth), torch.randn(2 * columns)
    x, residual = torch.randn(517, depth), torch.randn(517, 2 * columns)
    return Case(
        lambda x, residual: (F.linear(x, weight, bias) + residual).relu(),
        (x, residual),
        dynamic and [(0,), (0,)],
        dynamic and (x[:11], residual[:11]),
    )


@drawn(
    sizes, sizes, sizes, st.sampled_from([(2, 3), (1, 3), (2, 1), ()]), st.booleans(), st.booleans()
)
def test_any_batched_matmul(rows, depth, columns, batch, flips_left, flips_right):
    left = torch.randn(2, 3, *[rows, depth][:: -1 if flips_left else 1])
    right = torch.randn(*batch, *[depth, columns][:: -1 if flips_right else 1])
    return Case(
        lambda a, b: (a.mT if flips_left else a) @ (b.mT if flips_right else b), (left, right)
    )


@each_machine
def test_every_size_dynamic(machine):
    other = torch.randn(3, 1, 70), torch.randn(3, 70, 33)
    check_on(
        machine,
        torch.bmm,
        torch.randn(2, 5, 7),
        torch.randn(2, 7, 9),
        dynamic=[range(3)] * 2,
        other=other,
    )


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(24, width), nn.Linear(24, width, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@each_machine
@pytest.mark.parametrize("width", [5, 75])
def test_gate_and_up_are_one_matmul(machine, width):
    module = check_on(machine, Gated(width), torch.randn(9, 24))
    assert module.info["rewrites"]["merge-matmuls"] == 1


@drawn(
    st.sampled_from([(37, 37), (1, 300), (70, 5), (130, 530)]),
    st.sampled_from([8, 24, 64]),
    st.sampled_from(["causal", "none", "bool", "float", "padding"]),
    st.sampled_from([4, 2, 1]),
    st.booleans(),
    kernel="attention",
)
def test_any_attention(lengths, features, masking, key_heads, dynamic):
    def make(queries, keys):
        query, key, value = (
            torch.randn(2, queries, 4, features),
            *torch.randn(2, 2, key_heads, keys, features),
        )
        mask = torch.randn((2, 1, 1, keys) if masking == "padding" else (queries, keys))
        mask[0] = -torch.inf  # A fully masked row gives zeros.
        return query, key.clone(), value.clone(), mask if masking == "float" else mask > -0.5

    def attend(query, key, value, mask):
        mask = None if masking in ("none", "causal") else mask
        settings = {"is_causal": masking == "causal", "enable_gqa": True}
        return F.scaled_dot_product_attention(
            query.transpose(1, 2), key, value, mask, **settings
        ).transpose(1, 2)

    other = make(lengths[0], lengths[1] + 259) if dynamic else None
    axes = [(), (2,), (2,), (3 if masking == "padding" else 1,)] if dynamic else None
    return Case(attend, make(*lengths), axes, other)


def test_a_transformer_layer_needs_no_transposes_or_copies():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            q, k, v = (
                layer(x).unflatten(-1, (4, 16)).transpose(1, 2)
                for layer in (self.q, self.k, self.v)
            )
            return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) + x

    assert check_on("avx2", Layer(), torch.randn(2, 19, 64)).info["dispatches"] == 3
