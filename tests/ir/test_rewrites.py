import pytest
import torch
from support.helpers import assert_matches, build

import torchkiln
from torchkiln import passes
from torchkiln.common.options import Options
from torchkiln.dialect import Map, producer
from torchkiln.dialect import build as builders
from torchkiln.dialect.scalar import read
from torchkiln.driver.compile import compile_sources
from torchkiln.frontend.sources.source import Source
from torchkiln.ir.builder import create
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor


def test_a_second_rewrite_of_an_op_must_state_its_order():
    first, second = Pass("first", ""), Pass("second", "")
    earlier = first.rewrite("aten.cos")(lambda *_: None)
    second.rewrite("aten.cos")(lambda *_: None)
    with pytest.raises(ValueError, match=r"aten.cos already has a rewrite, in first"):
        Pass("both", "", first, second)
    with pytest.raises(ValueError, match="already has"):
        first.rewrite("aten.cos")(lambda *_: None)
    first.rewrite("aten.cos", after=earlier)(lambda *_: None)


@pytest.fixture
def early(monkeypatch):
    """A pass that runs before the others."""
    step = Pass("early", "")
    monkeypatch.setattr(passes, "TORCH_TO_KILN", (step, *passes.TORCH_TO_KILN))
    return step


def test_verifying_names_the_pass_that_breaks_the_ir(early):
    @early.rewrite("aten.relu")
    def broken(result, x):
        op = create("kiln.transpose", [x.value], [result.type.torch], order=(0, 0))
        return Tensor(op.result)

    source = Source(torch.nn.ReLU(), (torch.ones(2, 2),))
    with pytest.raises(torchkiln.KilnError, match=r"early left invalid IR: .* a permutation"):
        compile_sources({"main": source}, Options(verify_each=True))


def test_an_erased_op_leaves_no_reading_for_the_next_op_at_its_address(early):
    programs = []

    @early.rewrite("aten.exp")
    def to_a_map(result, x):
        programs.append(current_program())
        return builders.compute(x.shape, read(x).apply("exp"))

    @early.rewrite("aten.log")
    def skip_the_map(result, x):
        (source,) = producer(x, Map).body[0].operands
        assert len(current_program().rewriter.readings) == 1
        return source.detail

    def model(x):
        return x.exp().log() * 2

    assert_matches(build(model, torch.ones(3)), model, torch.randn(3))
    assert len(programs[0].rewriter.readings) == 0
