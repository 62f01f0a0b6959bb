"""Small calls copy through buffers that are kept, which must never show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.helpers import build
from torch.export import Dim

from torchkiln import KilnError


@pytest.fixture(scope="module")
def doubling():
    return build(lambda x: (x * 2, x), torch.ones(3, 4), dynamic=({0: Dim("rows", min=0)},))


@pytest.mark.parametrize("rows", [3, 0, 5000])
def test_results_are_the_callers_own(doubling, rows):
    x = np.ones((rows, 4), np.float32)
    first = doubling(x)
    doubling(x * 7)
    assert [result.tolist() for result in first] == [(x * 2).tolist(), x.tolist()]
    assert all(result.flags.writeable and not np.shares_memory(result, x) for result in first)


@pytest.mark.parametrize("rows", [3, 5000])
def test_strided_read_only_and_misaligned_inputs(doubling, rows):
    numbers = np.arange(rows * 8 + 1, dtype=np.float32)
    spread = np.broadcast_to(numbers[:4], (rows, 4))
    for x in (numbers[1:].reshape(-1, 4)[:rows], numbers[1:].reshape(-1, 8)[::-1, ::2], spread):
        assert np.array_equal(doubling(x)[0], x * 2)


def test_concurrent_callers_keep_their_inputs_apart(doubling):
    def is_right(number):
        return (doubling(np.full((3, 4), number, np.float32))[0] == 2 * number).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(2000)))


def test_a_call_like_the_last_but_for_its_count_of_arguments(doubling):
    x = np.ones((3, 4), np.float32)
    for wrong in ((), (x, x)):
        doubling(x)
        with pytest.raises(KilnError, match=r"argument|input"):
            doubling(*wrong)


def test_other_arguments_are_still_checked(doubling):
    assert doubling(np.ones((3, 4)))[0].dtype == np.float32
    for wrong, message in (
        (np.ones((3, 5), np.float32), "has shape 3x5"),
        (np.ones((3, 4), int), "is i64"),
    ):
        with pytest.raises(KilnError, match=message):
            doubling(wrong)
