"""Graphs that IREE fails on, unless the portable lowering steers around it."""

import pytest
import torch
import torch.nn.functional as F
from support.machines import check_on


def test_slices_that_are_gathered_from_scattered_into_or_reshaped():
    def function(x, y, z, index):
        gathered = x.narrow(1, 0, 1).fill_(1).index_select(0, index)
        scattered = y.narrow(1, 0, 1).fill_(3).index_fill_(0, index, 1)
        single = z.narrow(0, 0, 1).fill_(2)
        return gathered, scattered, single.index_copy(0, index[:1], single * 2)

    inputs = torch.randn(5, 8), torch.randn(3, 7, 13), torch.randn(32), torch.tensor([0, 2, 1])
    check_on("portable", function, *inputs, dynamic=[(0,), (0, 1)])


def test_maps_with_two_results():
    def function(x, y):
        transposed, unreduced = F.silu(x), (y > 0).to(torch.uint8) * 200
        pooled = F.max_pool2d(transposed * 2, 3, 3, 1, ceil_mode=True)
        return pooled, transposed, unreduced, (unreduced > 0).any(3)

    inputs = torch.randn(3, 1, 13), torch.randn(2, 3, 7, 8)
    check_on("portable", function, *inputs, dynamic=[(), (0, 2)])


def test_a_tensor_scattered_into_itself():
    def function(x):
        return x.scatter_reduce(1, (x > 0).long(), x, "amax"), x.scatter_add(0, (x > 0).long(), x)

    check_on("portable", function, torch.randn(3, 5, 8), dynamic=[(0, 1)])


def test_equal_scatters_into_zeros_get_a_buffer_each():
    def model(x, y, index):
        return [z.sum() + (index + index // 99).bincount() for z in (x, y)]

    check_on("portable", model, torch.ones(2, 5), torch.ones(9), torch.tensor([0, 2, 2]))


def test_a_normalization_beside_a_reduction_that_it_does_not_use():
    def model(x, counts):
        rows = x[:1].repeat_interleave(counts, 0)
        return F.rms_norm(rows, (6,), eps=1e-3), rows.mean(1, keepdim=True)

    check_on("portable", model, torch.randn(7, 6), torch.tensor([3]))


@pytest.mark.parametrize("machine", ["host", "portable"])
def test_an_empty_slice_at_the_end_of_an_axis(machine):
    check_on(machine, lambda x: (x[1:], x * 2), torch.randn(1, 1, 13), dynamic=[(2,)])
