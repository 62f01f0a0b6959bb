"""Calls with CUDA tensors, which queue their work on the caller's stream."""

import pytest
import torch
import torch.nn.functional as F
from support import standin
from support.cuda_tensors import OnCard, on_new_stream
from support.helpers import assert_close, build
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torchkiln
from torchkiln.common.options import Options
from torchkiln.dynamo.partition import compile_supported


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8)).requires_grad_(False)


def test_a_call_returns_before_its_work_is_done(model):
    module, inputs = build(model, torch.ones(9, 64), target="cuda"), torch.randn(6, 9, 64)
    with on_new_stream():
        module(kept := OnCard.queued(inputs[0])).cpu()
        standin.report()
        # New addresses go through IREE, and the last calls are replayed.
        results = [module(x) for x in (*map(OnCard.queued, inputs), *[kept] * 4)]
        report = standin.report()
        assert not report["launches"]
        assert report["counts"]["cuGraphLaunch"] > 0 < report["counts"]["cuLaunchKernel"]
        assert all(x.peek().isnan().all() for x in results)
        assert_close([x.cpu() for x in results], [model(x) for x in (*inputs, *[inputs[0]] * 4)])


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(300))

    def forward(self, x):
        return self.total.mul_(2).add_(x.softmax(0)).flip(0)


def test_state_keeps_its_order_from_stream_to_stream():
    model, inputs = Total(), torch.randn(5, 300)
    module, results = build(model, inputs[0], target="cuda"), []
    with on_new_stream():
        results.append(module(OnCard.queued(inputs[0])))
        with on_new_stream():
            results += [module(OnCard.queued(x)) for x in inputs[1:3]]
        results.append(module(OnCard.queued(inputs[3])))
    last = module(inputs[4])
    assert_close([*(x.peek() for x in results), last], [model(x) for x in inputs])


def test_streams_do_not_share_temporaries(model):
    module, inputs = build(model, torch.ones(9, 64), target="cuda"), torch.randn(2, 9, 64)
    pool = module._engine.session().device.pool
    for x in inputs:
        before = {id(kept) for alike in pool._kept.values() for kept in alike}
        with on_new_stream():
            assert_close(module(OnCard.queued(x)).cpu(), model(x))
        assert {id(kept) for alike in pool._kept.values() for kept in alike} - before


def test_values_can_still_fail_a_call_or_choose_its_branch():
    def function(x, rows):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x[rows],)), x[x > 0].sum()

    x, rows = torch.rand(5, 8), torch.tensor([4, 0])
    module = build(function, x, rows, target="cuda")
    with on_new_stream():
        for own in (x, -x, x, -x):
            found = module(OnCard.queued(own), OnCard.queued(rows))
            assert_close([y.cpu() for y in found], function(own, rows))
        with pytest.raises(torchkiln.KilnError, match="out of"):
            module(OnCard.queued(x), OnCard.queued(rows + 1))
    with on_new_stream(is_capturing=True), pytest.raises(torchkiln.KilnError, match="captured"):
        module(OnCard.queued(x), OnCard.queued(rows))


def test_the_backend_takes_a_graph_on_a_card(caplog):
    def function(q, k, attend):
        positions = torch.arange(q.size(-1), device=q.device)
        return attend(q + positions, k).transpose(1, 2).relu()

    def kernel(q, k):
        return torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, k, None, False, scale=0.1
        )[0]

    inputs = torch.randn(2, 1, 2, 16, 8)
    with FakeTensorMode():
        fakes = [torch.empty(inputs.shape[1:], device="cuda:0") for _ in range(2)]
        graph = make_fx(lambda q, k: function(q, k, kernel))(*fakes)
    compiled = compile_supported(graph, Options(samples=False), set())
    with on_new_stream():
        compiled(*map(OnCard.queued, inputs))
        standin.report()
        found = compiled(*map(OnCard.queued, inputs))
        expected = function(
            *inputs, lambda q, k: F.scaled_dot_product_attention(q, k, k, scale=0.1)
        )
        assert_close(found.cpu(), expected)
    assert any(x["kernel"].startswith("attention") for x in standin.report()["launches"])
    assert not [x for x in caplog.messages if "PyTorch" in x]
