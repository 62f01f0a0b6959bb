"""No assumption about a size is dropped: a call is right, or it is refused by line."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import Function, assert_matches, build, check
from torch import nn
from torch.export import Dim

import torchkiln

AUTO = Dim.AUTO
HERE = r"at test_size_rules.py:\d+"


def attend(q, k):
    return F.scaled_dot_product_attention(q, k, k, is_causal=True if q.shape[1] > 1 else False)  # noqa: SIM210


def test_causal_only_for_several_queries():
    q, k = torch.randn(1, 5, 8), torch.randn(1, 9, 8)
    module = check(attend, q, k, dynamic=({1: Dim("queries")}, {1: Dim("keys")}))
    with pytest.raises(torchkiln.KilnError, match=f"needs queries > 1 {HERE}, but queries .* is 1"):
        module(q[:, :1], k)


def test_that_branch_changes_nothing_in_self_attention():
    x = torch.randn(1, 5, 8)
    module = check(lambda x: attend(x, x), x, dynamic=({1: AUTO},))
    assert_matches(module, lambda x: attend(x, x), x[:, :1])


def test_a_size_that_rules_tie_to_another_is_tried_with_it():
    def function(x, mask):
        return torch.cat([attend(x, x), mask.view(x.size(0), -1)[..., None]], 2)

    x, mask, axes = torch.randn(2, 5, 8), torch.rand(2, 5), {0: AUTO, 1: AUTO}
    module = check(function, x, mask, dynamic=(axes, axes))
    assert_matches(module, function, x[:, :1], mask[:, :1])


BRANCHES = {
    "remainder": (lambda x: x * 2 if x.shape[0] % 4 else x * 3, 8, r"shape\[0\] % 4 != 0"),
    "hidden by zeros": (lambda x: x - x.mean(0) if x.size(0) > 1 else x * 1, 1, r"\[0\] > 1"),
    "after a guard on strides": (
        lambda x: x.T.flatten() * (2 if x.size(0) != 1 else 3),
        1,
        r"\[0\] != 1",
    ),
    "for large values only": (lambda x: x.clamp(max=1e3) if x.size(0) == 1 else x + 0, 1, "!= 1"),
    "another dtype": (lambda x: x.double() if x.size(0) == 1 else x * 1, 1, "!= 1"),
    "empty": (lambda x: x.sum(0) if x.size(0) else x.new_ones(3), 0, "> 0"),
    "a derived size": (lambda x: x * (2 if x.size(0) // 2 > 1 else 3), 3, r"// 2 > 1"),
    "squeeze": (lambda x: x.squeeze().softmax(0), 1, "!= 1"),
    "an extreme of nothing": (lambda x: x.amax(0), 0, ">= 1"),
    "a negative zero": (lambda x: torch.arange(9.0)[-x.size(0) :], 0, ">= 1"),
    "batch statistics": (lambda x: F.batch_norm(x, None, None, training=True), 1, "!= 1"),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_becomes_a_rule(name):
    function, rows, condition = BRANCHES[name]
    module = build(function, torch.zeros(5, 3), dynamic=({0: AUTO},), verify=True)
    assert_matches(module, function, torch.randn(7, 3))
    with pytest.raises(torchkiln.KilnError, match=f"needs .*{condition} {HERE}, but .* is {rows}"):
        module(torch.ones(rows, 3))


def test_a_branch_that_only_chooses_a_constant():
    def function(x):
        return x * 2, None, "many" if x.size(0) > 1 else "one"

    module = build(function, torch.ones(5, 3), dynamic=({0: AUTO},))
    assert module(torch.ones(2, 3))[1:] == (None, "many")
    with pytest.raises(torchkiln.KilnError, match=f"> 1 {HERE}"):
        module(torch.ones(1, 3))


def test_a_branch_on_two_sizes_at_once():
    def function(x):
        return x * (3 if x.size(0) == 1 and x.size(1) == 1 else 2)

    module = check(function, torch.randn(4, 5), dynamic=({0: AUTO, 1: AUTO},))
    with pytest.raises(torchkiln.KilnError, match=HERE):
        module(torch.ones(1, 1))


def test_strides_and_windows_restrict_nothing():
    def function(x, image):
        pooled = [pool(image, 2, 2, 1, ceil_mode=True) for pool in (F.max_pool2d, F.avg_pool2d)]
        return x.permute(1, 0, 2).flatten(1), *pooled, F.max_pool2d(image, 3, 2, 1, 1, True)

    axes = {0: AUTO, 1: AUTO}, {2: AUTO, 3: AUTO}
    module = check(function, torch.randn(4, 5, 8), torch.randn(1, 2, 12, 12), dynamic=axes)
    for shape, side in (((4, 1, 8), 7), ((1, 1, 8), 2), ((1, 3, 8), 1)):
        assert_matches(module, function, torch.randn(shape), torch.randn(1, 2, side, 7))


@pytest.mark.parametrize("aligns", [True, False])
def test_resizing_to_any_size(aligns):
    def resize(x, y):
        return F.interpolate(x, y.shape[2:], mode="bilinear", align_corners=aligns)

    axes = ({2: AUTO, 3: AUTO},) * 2
    module = check(resize, torch.randn(1, 2, 5, 6), torch.ones(1, 1, 9, 8), dynamic=axes)
    for old, new in (((5, 6), (1, 1)), ((1, 4), (3, 1)), ((7, 7), (7, 20))):
        assert_matches(module, resize, torch.randn(1, 2, *old), torch.ones(1, 1, *new))


def test_a_start_whose_sign_is_not_its_text():
    def place(x):
        y = torch.zeros(10)
        y[10 - x.size(0) :] = x
        return y, y[9 - x.size(0)], y[x.size(0) - 9]

    module = check(place, torch.randn(4), dynamic=({0: Dim("n", max=8)},))
    for count in (1, 8):
        assert_matches(module, place, torch.randn(count))


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_ordinary_models_take_batch_one_and_length_one(family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 20}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=1, num_attention_heads=2, use_cache=False, **sizes
    )
    inner = getattr(transformers, f"{family}Model")(config).eval()
    model = Function(lambda ids: inner(ids).last_hidden_state)
    model.inner = inner
    module = check(model, torch.randint(20, (2, 5)), dynamic=(({0: AUTO, 1: AUTO},),))
    for shape in ((1, 1), (1, 4), (3, 1)):
        assert_matches(module, model, torch.randint(20, shape))


def test_a_narrowed_range_is_reported(caplog):
    ranged = ({0: Dim.DYNAMIC(min=1, max=64)},)
    build(nn.Linear(3, 3), torch.ones(5, 3), dynamic=ranged)
    assert "torchkiln" not in caplog.text
    build(BRANCHES["hidden by zeros"][0], torch.ones(5, 3), dynamic=ranged)
    assert "shape[0] cannot take every size that was declared: the model needs" in caplog.text
    caplog.clear()
    build(lambda x: x[:, 0] + torch.ones(20)[: x.size(0)], torch.ones(5, 3), dynamic=ranged)
    assert "shape[0]" in caplog.text
    assert "20" in caplog.text


def test_where_eager_refuses_an_empty_input_so_do_we():
    module = build(
        lambda x: x.view(x.size(0), -1), torch.ones(4, 2, 3), dynamic=({0: AUTO},), verify=True
    )
    with pytest.raises(torchkiln.KilnError, match="at least 1"):
        module(torch.ones(0, 2, 3))


def test_a_slice_of_a_table_reaches_its_end():
    table = torch.randn(1, 16)
    add = lambda x: x + table[:, : x.shape[1]]  # noqa: E731
    module = build(add, torch.ones(2, 5), dynamic=({1: Dim.DYNAMIC(max=16)},))
    assert_matches(module, add, torch.ones(2, 16))
    module = build(add, torch.ones(2, 5), dynamic=({1: AUTO},))
    with pytest.raises(torchkiln.KilnError, match=r"needs [\w.\[\]]+ <= 16"):
        module(torch.ones(2, 17))


def test_a_branch_that_the_examples_other_sizes_hide():
    def overwrite(x):
        y = x * 2 if x.size(1) > 1 else x * 3
        y[:2] = 0
        return y

    module = build(overwrite, torch.ones(2, 5), dynamic=({0: AUTO, 1: AUTO},))
    with pytest.raises(torchkiln.KilnError, match=HERE):
        module(torch.ones(3, 1))
