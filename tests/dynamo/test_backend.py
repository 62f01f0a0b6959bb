from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.helpers import assert_close, randomized
from torch import nn

from torchkiln.dynamo.tensor_call import TensorCall


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """The module that served each call."""
    torch.compiler.reset()
    modules, call = [], TensorCall.__call__
    monkeypatch.setattr(
        TensorCall, "__call__", lambda self, x: (modules.append(self.module), call(self, x))[1]
    )
    with torch.no_grad():
        yield modules


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "torchkiln"]


def test_updated_weights_are_never_stale(served, caplog):
    model, x = (
        randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())),
        torch.randn(2, 3, 9, 9),
    )
    compiled = torch.compile(model, backend="kiln")
    updates = [
        lambda: None,
        lambda: model[0].weight.data.mul_(2),  # No version counter sees this.
        lambda: model[1].running_mean.add_(1),
        lambda: model[0].load_state_dict(nn.Conv2d(3, 8, 3).state_dict(), assign=True),
    ]
    for update in updates:
        update()
        assert_close(compiled(x), model(x))
    assert len(served) == len(updates)
    assert not logged(caplog)


def test_freezing_folds_the_weights_and_notices_new_ones(served, caplog):
    def network():
        return randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))

    first, second, x = network(), network(), torch.randn(2, 3, 9, 9)
    compiled = torch.compile(lambda model: model(x), backend="kiln", options={"freezing": True})
    for model in (first, first, second):
        assert_close(compiled(model), model(x))
    first[1].running_mean.add_(1)
    assert_close(compiled(first), first(x))
    first[0].weight.data = torch.randn(8, 3, 3, 3)
    assert_close(compiled(first), first(x))
    assert len(set(served)) == 4
    assert all(len(x.info["inputs"]) == x.info["rewrites"]["fold-batch-norm"] == 1 for x in served)
    assert not logged(caplog)


def test_freezing_leaves_a_buffer_that_the_model_changes(served):
    class Counter(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.calls.add_(1)

    model, x = Counter(4, 4), torch.randn(3, 4)
    model.register_buffer("calls", torch.zeros(()))
    compiled = torch.compile(model, backend="kiln", options={"freezing": True})
    for calls in (1, 2, 3):
        assert_close(compiled(x), nn.Linear.forward(model, x) * calls)
    assert (len(served), len(set(served))) == (3, 1)


def test_dynamic_shapes_share_one_module(served, caplog):
    model = nn.Sequential(nn.Linear(5, 7), nn.Softmax(1))
    compiled = torch.compile(model, backend="kiln", dynamic=True)
    for rows in (2, 17, 4):
        x = torch.randn(rows, 5)
        assert_close(compiled(x), model(x))
    assert not logged(caplog)
    assert (len(served), len(set(served))) == (3, 1)


@pytest.mark.slow
def test_a_dynamic_transformer_is_one_module_that_checks_its_ids(served, caplog):
    config = transformers.BertConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=99,
    )
    model = transformers.BertModel(config).eval()
    compiled = torch.compile(model, backend="kiln", dynamic=True)
    for shape in ((2, 5), (3, 17), (4, 4)):
        ids = torch.randint(99, shape)
        assert_close(compiled(ids).last_hidden_state, model(ids).last_hidden_state)
    assert not logged(caplog)
    assert (len(served), len(set(served))) == (3, 1)
    with pytest.raises(IndexError):
        compiled(torch.full((2, 5), 99))


def test_what_we_cannot_compile_runs_in_pytorch(served, caplog):
    def model(x):
        return torch.fft.rfft(x.tanh().t()).abs().softmax(0) + torch.linalg.inv(x[:3, :3]).sum()

    compiled = torch.compile(model, backend="kiln")
    for x in torch.randn(2, 6, 4):
        assert_close(compiled(x), model(x))
    (line,) = logged(caplog)
    assert "_fft_r2c" in line
    assert len(served) >= 4


def test_mutations_and_aliases_survive():
    def model(x):
        return x.mul_(2)[1], x.t().exp()

    x = torch.ones(2, 3)
    row, turned = torch.compile(model, backend="kiln")(x)
    row += 1
    assert x.tolist() == [[2] * 3, [3] * 3]
    assert turned.stride() == (1, 3)


def test_gradients_run_in_pytorch(served, caplog):
    model = nn.Linear(3, 1)
    compiled = torch.compile(model, backend="kiln")
    with torch.enable_grad():
        for _ in range(2):
            compiled(torch.ones(3)).backward()
    assert model.weight.grad.tolist() == [[2, 2, 2]]
    assert (len(logged(caplog)), served) == (1, [])
    with torch.inference_mode():
        assert_close(compiled(torch.ones(3)), model(torch.ones(3)))
    assert len(served) == 1


def shifted_boxes(x):
    boxes = x * 2
    corners, (left, _) = boxes[:, :2], boxes.T.split(2)
    torch._dynamo.graph_break()
    corners -= 1
    left *= 3
    return boxes


def strided(x):
    view = (x * 2)[1:, ::2]
    return view.as_strided((2, 2), view.stride()), view.as_strided((3,), (1,))


@pytest.mark.parametrize("model", [shifted_boxes, strided])
def test_views_stay_views(model, served):
    x = torch.randn(5, 4)
    assert_close(torch.compile(model, backend="kiln")(x), model(x))
    assert served


def test_a_scale_factor_at_several_sizes(served, caplog):
    def model(x):
        return nn.functional.interpolate(x, scale_factor=1.5) + 1

    compiled = torch.compile(model, backend="kiln")
    for side in (8, 11, 13):
        assert_close(compiled(x := torch.randn(1, 2, side, side)), model(x))
    assert (len(served), logged(caplog)) == (3, [])


def test_an_input_and_an_output_can_be_resized():
    result = torch.compile(torch.exp, backend="kiln")(x := torch.zeros(4))
    assert result.resize_(99)[:4].tolist() == [1] * 4
    assert x.resize_(99)[:4].tolist() == [0] * 4


def test_inputs_that_move_or_change_in_place_are_read_again(served):
    def model(small, large):
        return small * 2, large + small

    compiled = torch.compile(model, backend="kiln")
    smalls, larges = torch.randn(40), torch.randn(2 * 4000 * 4 + 9)
    # An offset of 1 is misaligned.
    for offset in (0, 0, 4, 4, 0, 1, 1, 8):
        given = smalls[offset : offset + 4], larges[offset : offset + 16000].view(4000, 4)
        assert_close(compiled(*given), model(*given))
        smalls.normal_(), larges.normal_()
    assert (len(served), len(set(served))) == (8, 1)


def test_autocast_rounds_once(served):
    def model(x, y):
        with torch.autocast("cpu", enabled=False):
            inverse = torch.linalg.inv(x)
            return torch.linalg.matrix_exp(inverse) @ y

    x, y = torch.eye(3) + torch.rand(3, 3) / 4, torch.randn(3, 3)
    with torch.autocast("cpu"):
        assert_close(torch.compile(model, backend="kiln")(x, y), model(x, y))


def test_first_calls_from_four_threads(served, caplog):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    compiled = torch.compile(model, backend="kiln")

    @torch.no_grad()
    def work(_):
        for _ in range(10):
            assert_close(compiled(x := torch.randn(2, 8)), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (len(served), logged(caplog)) == (40, [])
