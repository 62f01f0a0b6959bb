"""Products that are not of f32 rows by constant weights. None may be left to IREE."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import strategies as st
from support.catalog import at_sizes
from support.drawn_cases import Case, check_together, drawn
from support.helpers import assert_matches, build, check
from support.machines import check_on, kernels_of
from torch import nn, randn

from torchkiln import KilnError
from torchkiln.ir.rewrite import NoMatch
from torchkiln.lowering.cpu.gemm import matmul

transformers.MixtralModel  # noqa: B018  It defines transformers::grouped_mm_fallback.
grouped_mm = torch.ops.transformers.grouped_mm_fallback


def test_every_dtype_and_shape_gets_a_kernel_of_ours():
    def integers(dtype, *shapes):
        return tuple(torch.randint(-99, 99, shape).to(dtype) for shape in shapes)

    def correlated(size):
        return randn(1, 4, 9 + size, 11), randn(6, 2, size, 3)

    cases = [
        Case(nn.Linear(37, 21).double(), (randn(19, 37).double(),)),
        Case(nn.Linear(37, 21).double(), (randn(1, 37).double(),)),
        Case(nn.Conv2d(5, 19, 3, 2, 1).double(), (randn(2, 5, 9, 11).double(),)),
        Case(nn.Conv2d(9, 9, 3, groups=9).double(), (randn(1, 9, 9, 11).double(),)),
        *(
            Case(torch.bmm, integers(x, (2, 9, 33), (2, 33, 19)))
            for x in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
        ),
        Case(F.conv2d, integers(torch.int64, (1, 3, 8, 9), (5, 3, 2, 3))),
        Case(lambda x, y: x @ y + 1, (randn(3, 0), randn(0, 4))),
        Case(F.linear, (randn(1, 70), randn(33, 70), randn(33))),
        Case(torch.mm, (randn(1, 70), randn(70, 33))),
        at_sizes(lambda x, y: F.conv2d(x, y, None, (1, 2), (0, 1), groups=2), correlated, 3, 5),
    ]
    for module in check_together(cases, ["avx2", "host"]):
        assert "lower-contractions" not in module.info["rewrites"]
        assert b"_dispatch_" not in module._engine.archive.image.tobytes()


def test_an_f64_product_keeps_subnormal_numbers():
    x = torch.full((5, 20), 1e-310, dtype=torch.float64)
    assert torch.equal(build(torch.mm, x, torch.eye(20).double())(x, torch.eye(20).double()), x)


def test_a_compile_names_a_heavy_op_that_is_left_to_iree(monkeypatch, caplog):
    def refuse(*_):
        raise NoMatch("planted")

    def model(x):
        return x @ x

    check(model, randn(128, 128))
    assert "IREE" not in caplog.text
    monkeypatch.setattr(matmul, "match", refuse)
    check(model, randn(128, 128))
    line = model.__code__.co_firstlineno + 1
    assert f"the matmul at test_products.py:{line} runs on IREE's generic code" in caplog.text


@drawn(
    st.lists(st.sampled_from([3, 0, 1, 29, 140]), min_size=1, max_size=4),
    st.sampled_from([7, 64, 130]),
    st.sampled_from([5, 48, 100]),
    st.integers(0, 2),
    machines=["avx2", "portable"],
    kernel="grouped_matmul",
)
def test_any_groups(counts, depth, columns, ungrouped):
    weights = randn(len(counts), columns, depth)

    def make(own):
        return randn(sum(own) + ungrouped + 2, depth), torch.tensor(own).cumsum(0).int()

    return at_sizes(
        lambda x, ends: grouped_mm(x, weights.mT, ends).relu(),
        make,
        counts,
        [x + 1 for x in reversed(counts)],
    )


def test_offsets_that_fall_or_overrun_are_refused():
    weights, x = randn(2, 8, 8), randn(9, 8)
    module = build(lambda x, ends: grouped_mm(x, weights, ends), x, torch.tensor([4, 9]))
    for ends in ([5, 4], [4, 10], [-1, 9]):
        with pytest.raises(KilnError, match="must rise from 0, and stay in the input"):
            module(x, torch.tensor(ends))


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_a_mixture_of_experts_on_many_tokens(family):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 32)
    sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2)
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_hidden_layers=1, vocab_size=50, num_experts=4, use_cache=False
    )
    model, other = transformers.AutoModel.from_config(config), (torch.randint(50, (1, 41)),)
    module = check_on("host", model, torch.randint(50, (1, 9)), dynamic=[(1,)], other=other)
    assert "grouped_matmul" in kernels_of(module)


class RelativePositions(nn.Embedding):
    def forward(self, queries):
        at = torch.arange(queries.size(1))
        table = super().forward((at - at[:, None]).clamp(-8, 8) + 8)
        return torch.einsum("hld,lrd->hlr", queries, table)


def test_a_table_of_positions_is_built_when_the_module_starts():
    model, x = RelativePositions(17, 32), randn(4, 200, 32)
    module = check(model, x)
    assert module.info["dispatches"] == 1
    assert len(module._engine.archive.image) < 1 << 20 < module._engine.archive.metadata.prepared
    assert_matches(module, model, x + 1)


def test_what_must_not_be_built_when_the_module_starts():
    """A table that the call writes to or returns, and weights that widen."""
    narrow = torch.randint(-9, 9, (1500, 1000), dtype=torch.int8)

    def model(x, rows):
        table = torch.arange(1100.0)[:, None] + torch.arange(1000.0)
        return (
            table.sin().index_add(0, rows, x),
            table.cos(),
            x @ (narrow * x.new_ones(1000).cumsum(0)).mT,
        )

    module = check(model, *(inputs := (randn(2, 1000), torch.tensor([3, 5]))))
    assert module._engine.archive.metadata.prepared < 1 << 20
    assert_matches(module, model, *inputs)
