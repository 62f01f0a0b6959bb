"""A write through a view lands where eager's does, or the model or the call is refused."""

import math

import pytest
import torch
from support.helpers import Function, assert_matches, build, check
from torch.export import Dim

import torchkiln

HERE = r"at test_aliasing.py:\d+"
BOTH = ({0: Dim.AUTO, 1: Dim.AUTO},)


def into_the_input(x):
    return x.transpose(0, 1).flatten(1).relu_() + 1


def into_the_copy(x):
    y = x * 2
    copy = y.transpose(0, 1).contiguous()
    y.neg_()
    return copy


def through_two_copies(x):
    y = x * 2
    y.transpose(0, 1).contiguous().transpose(0, 1).reshape(-1).neg_()
    return y


@pytest.mark.parametrize("function", [into_the_input, into_the_copy, through_two_copies])
def test_a_copy_that_is_a_view_at_size_one(function):
    module = check(function, torch.randn(3, 5, 4), dynamic=BOTH)
    assert_matches(module, function, torch.randn(2, 7, 4))
    with pytest.raises(torchkiln.KilnError, match=f"!= 1 {HERE}"):
        module(torch.randn(3, 1, 4))


def test_a_copy_that_is_a_view_at_the_full_width():
    def function(x, y):
        z = x * 2
        z[:, : y.size(0)].reshape(-1).neg_()
        return z

    dynamic = (None, {0: Dim.DYNAMIC(max=6)})
    module = check(function, torch.randn(3, 6), torch.ones(4), dynamic=dynamic)
    with pytest.raises(torchkiln.KilnError, match=HERE):
        module(torch.randn(3, 6), torch.ones(6))


def test_a_write_that_nothing_else_sees_restricts_nothing():
    def function(x):
        return (x * 2).transpose(0, 1).flatten(1).relu_()

    module = check(function, torch.randn(3, 5, 4), dynamic=BOTH)
    assert_matches(module, function, torch.randn(1, 1, 4))


@pytest.mark.parametrize("exported", [False, True])
def test_a_write_through_an_expansion_that_repeats_nothing(exported):
    def function(x):
        y = x * 1
        y.expand(1, 1, -1).fill_(1)
        return y

    x = torch.tensor([1e9, math.inf, 2])
    model = torch.export.export(Function(function), (x,)) if exported else Function(function)
    assert torchkiln.compile(model, (x,))(x).tolist() == [1, 1, 1]


def test_a_write_through_one_that_repeats_is_refused():
    def function(x):
        y = x * 1
        y.expand(3, -1).fill_(1)
        return y

    with pytest.raises(torchkiln.KilnError, match=rf"aten.expand ×1 {HERE}: .*\.clone\(\)"):
        build(function, torch.zeros(4))


@pytest.mark.parametrize("portable", [False, True])
def test_a_tensor_that_is_scattered_into_keeps_its_values_for_later_readers(portable):
    def function(x, index):
        y = x.relu_()
        scattered = y.index_copy(2, index, y.narrow(2, 0, 1) * 2).half()
        return y, scattered, y * torch.arange(32.0), y.view(30, 32) @ torch.ones(32, 8)

    check(function, torch.randn(2, 3, 5, 32), torch.tensor([0]), portable=portable)
