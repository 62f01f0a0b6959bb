import copy
import pickle

import numpy as np
import pytest
import torch
from support.helpers import assert_matches, build
from torch import nn

import torchkiln


class Log(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.rows = nn.Buffer(torch.zeros(4, 3), persistent=persistent)
        self.count = nn.Buffer(torch.tensor(5))

    def forward(self, row, position):
        self.rows[position] = row
        self.count = self.count + 1
        return self.rows.sum(0) * self.count, self.rows


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_buffer_written_at_a_position(persistent, shape, portable):
    model = Log(persistent)
    module = torchkiln.compile(
        model, (torch.ones(3), torch.zeros(shape, dtype=torch.int64)), portable=portable
    )
    assert not model.rows.any()
    assert model.count == 5
    for position in (2, 0, 2):
        assert_matches(module, model, torch.randn(3), torch.full(shape, position))


def test_a_scalar_position_among_other_indices():
    def write(x, position):
        x = x.clone()
        x[1, ..., position] = 7
        x[None, :, position, 1:] = x[None, None, :, 0, :3]
        return x

    module = build(write, torch.randn(2, 3, 4), torch.tensor(0))
    assert_matches(module, write, torch.randn(2, 3, 4), torch.tensor(-1))


@pytest.fixture(scope="module")
def compiled():
    return build(Log(), torch.ones(3), torch.tensor([0]))


ROW = np.ones(3, np.float32)


def test_an_output_is_not_the_state(compiled):
    module = compiled.new_state()
    _, first = module(ROW, [0])
    module(ROW, [1])
    assert first.sum() == 3


def test_reset_and_independent_states(compiled):
    one, other = compiled.new_state(), compiled.new_state()
    assert [one(ROW, [i])[0][0] for i in range(2)] == [6, 14]
    assert other(ROW, [3])[0][0] == 6
    one.reset()
    assert one(ROW, [3])[0][0] == 6


def test_a_pickle_carries_the_state(compiled):
    module = compiled.new_state()
    module(ROW, [0])
    for clone in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module), module):
        assert clone(ROW, [1])[0][0] == 14


def test_a_refused_call_keeps_the_state_or_demands_a_reset(compiled):
    module = compiled.new_state()
    module(ROW, [0])
    with pytest.raises(torchkiln.KilnError, match="shape"):
        module(np.ones(4), [1])
    assert module(ROW, [1])[0][0] == 14
    with pytest.raises(torchkiln.KilnError, match="out of range"):
        module(ROW, [4])
    with pytest.raises(torchkiln.KilnError, match=r"reset\(\) first"):
        module(ROW, [2])
    module.reset()
    assert module(ROW, [2])[0][0] == 6


def test_state_that_is_read_while_it_changes():
    class Turning(nn.Module):
        def __init__(self):
            super().__init__()
            self.ring, self.last = nn.Buffer(torch.arange(50_000.0)), nn.Buffer(torch.zeros(50_000))

        def forward(self, x):
            before = self.ring + self.last
            self.ring.copy_(self.ring.flip(0))
            self.last.copy_(x)
            return before

    model = Turning()
    module = build(model, torch.zeros(50_000))
    for _ in range(3):
        assert_matches(module, model, torch.randn(50_000))


def test_a_changed_input_is_written_back():
    def double(x, y):
        return x.mul_(2).sum() + y

    example = torch.ones(2, 3)
    module = build(double, example, torch.ones(1), verify=True)
    assert example.sum() == 6
    array, tensor = np.ones((3, 2), np.float32).T, torch.ones(2, 3)
    assert module(array, [0.0]) == module(tensor, [0.0]).item() == array.sum() == tensor.sum() == 12
    with pytest.raises(torchkiln.KilnError, match="writable"):
        module([[1.0] * 3] * 2, [0.0])
