import collections

import ml_dtypes
import numpy as np
import pytest
import torch
from support.helpers import Function, assert_close, assert_matches, build, check
from torch import nn
from torch.export import Dim

import torchkiln


class Nested(nn.Module):
    def forward(self, pair, scale=2.0, *, options, unused=None):
        first, (second,) = pair
        return {
            "sum": (first + second) * scale,
            "more": [options["bias"] + 1, None, 3, first.size(0) * 2],
        }


def test_nests_keywords_scalars_and_none():
    x, rows = torch.randn(3, 2), {0: Dim("rows")}
    shapes = ((rows, [rows]), None, {"bias": None}, None)
    module = torchkiln.compile(
        Nested(), ((x, [x]), 0.5), {"options": {"bias": x[0]}, "unused": None}, shapes
    )
    assert [spec["name"] for spec in module.info["inputs"]] == [
        "pair.0",
        "pair.1.0",
        "options.bias",
    ]
    y = torch.randn(5, 2)
    result = module(options={"bias": y[1]}, pair=(y, [y * 2]))
    assert_close(result, Nested()((y, [y * 2]), 0.5, options={"bias": y[1]}))
    assert list(result) == ["sum", "more"]
    with pytest.raises(torchkiln.KilnError, match=r"'scale' is 3.0, but it was fixed at 0.5"):
        module((y, [y]), 3.0, options={"bias": y[1]})


def test_a_named_tuple_comes_back_as_a_tuple():
    Pair = collections.namedtuple("Pair", "low high")
    assert build(lambda x: Pair(x.min(), x.max()), torch.ones(2))(torch.tensor([1.0, 2])) == (1, 2)


@pytest.mark.parametrize("portable", [False, True])
def test_every_dtype_passes_through(portable):
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ]
    inputs = [torch.tensor([0, 1, 100, 120]).to(getattr(torch, name)) for name in names]
    check(
        lambda *xs: [(x + x.flip(0), x.float() * 2, x.amax()) for x in xs],
        *inputs,
        portable=portable,
    )


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_linear_keeps_its_dtype(dtype, portable):
    check(nn.Linear(33, 20).to(dtype), torch.randn(4, 33).to(dtype), portable=portable)


def test_numpy_in_gives_numpy_out():
    result = build(torch.neg, torch.ones(2, dtype=torch.bfloat16))(np.ones(2, ml_dtypes.bfloat16))
    assert result.dtype == ml_dtypes.bfloat16
    assert result.tolist() == [-1, -1]


def test_any_strides():
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    assert_matches(build(model, x), model, x.to(memory_format=torch.channels_last))


class Holdings(nn.Module):
    def __init__(self):
        super().__init__()
        self.parameter = nn.Parameter(torch.randn(100))
        self.kept, self.unkept = (
            nn.Buffer(torch.randn(100)),
            nn.Buffer(torch.rand(100) > 0.5, persistent=False),
        )
        self.attribute = torch.randn(100)

    def forward(self, x):
        return (
            torch.where(self.unkept, x * self.parameter, self.kept)
            + self.attribute * x
            + torch.tensor([2.0])
        )


@pytest.mark.parametrize("form", ["module", "exported", "graph module"])
def test_parameters_buffers_and_constants(form):
    model, x = Holdings(), torch.randn(100)
    program = torch.export.export(model, (x,))
    graph = str(program.graph)
    given = {
        "module": (model, (x,)),
        "exported": (program,),
        "graph module": (program.module(), (x,)),
    }
    assert_matches(torchkiln.compile(*given[form]), model, torch.randn(100))
    assert str(program.graph) == graph


def test_one_example_tensor_for_two_inputs_stays_two_inputs():
    x = torch.randn(3)
    assert_matches(build(torch.sub, x, x), torch.sub, x, torch.randn(3))


def test_outputs_never_share_memory():
    class Aliases(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Buffer(torch.arange(100.0))

        def forward(self, x):
            y = x + 1
            return x, x[1:], y, y.view(-1, 1), self.table

    module, x = build(Aliases(), torch.zeros(100)), np.zeros(100, np.float32)
    for output in module(x):
        output += 7
    assert not x.any()
    assert [output.flat[0] for output in module(x)] == [0, 0, 1, 1, 0]


def test_a_write_to_a_copy_leaves_the_input_alone():
    def write(x, index):
        return x.index_put([index], x[:1] * 0 + 5)

    x = np.zeros((4, 32), np.float32)
    assert build(write, torch.zeros(4, 32), torch.tensor([1]))(x, [2]).sum() == 160
    assert not x.any()


def test_numbers_from_sizes_and_items():
    def model(x, position):
        start = position.item()
        return x * x.size(0) ** -0.5 + start, x[start], torch.arange(x.size(0) // 2)

    module = check(
        Function(model).function,
        torch.randn(6, 3),
        torch.tensor(2),
        dynamic=({0: Dim.DYNAMIC}, None),
    )
    assert_matches(module, model, torch.randn(9, 3), torch.tensor(-2))
    with pytest.raises(torchkiln.KilnError):
        module(torch.randn(9, 3), torch.tensor(9))
