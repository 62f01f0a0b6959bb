import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, assert_matches, build, check, slow
from torch.export import Dim

import torchkiln

POWERS = (0, 0.5, 1, 2, 3, torch.inf)
both_lowerings = pytest.mark.parametrize("portable", [False, True])


def all_distances(a, b):
    return [torch.cdist(a, b, p) for p in (*POWERS, 1.7)] + [F.pdist(b, p) for p in (*POWERS, 1.7)]


@both_lowerings
def test_known_distances(portable):
    def distances(x):
        return torch.cat([torch.cdist(x[:1], x[1:], p)[0] for p in POWERS]), torch.cat(
            [F.pdist(x, p) for p in POWERS]
        )

    x = torch.tensor([[0.0, 0, 1], [3, 4, 1]])
    assert_close(
        build(distances, x, portable=portable)(x), [torch.tensor([2, 13.9282, 7, 5, 4.4979, 4])] * 2
    )


@pytest.mark.parametrize("portable", [False, slow(True)])
def test_one_module_serves_any_row_count(portable):
    a, b, features = Dim("a"), Dim("b"), Dim("features")
    shapes = ({1: a, 2: features}, {0: b, 1: features})
    module = check(
        all_distances, torch.randn(2, 10, 5), torch.randn(11, 5), dynamic=shapes, portable=portable
    )
    for rows, others, width in (
        (40, 2, 5),
        (1, 150, 19),
        (0, 1, 3),
        (25, 25, 1),
        (3, 0, 2),
        (3, 4, 0),
    ):
        assert_matches(
            module, all_distances, torch.randn(2, rows, width), torch.randn(others, width)
        )
    x = torch.randn(6, 5)
    x[0, 0], x[1, 1], x[2, 1] = torch.nan, torch.inf, torch.inf
    assert_matches(module, all_distances, torch.stack([x, -x]), x)
    # Below 26 rows the route is the direct one, which loses nothing to cancellation.
    far = torch.randn(20, 5) + 1e4
    assert_matches(module, all_distances, torch.stack([far, far]), far)


@pytest.mark.parametrize("dtype", [torch.float16, slow(torch.bfloat16)])
def test_16_bit_inputs_accumulate_in_f32(dtype):
    a, b = torch.randn(30, 500).to(dtype), torch.randn(9, 500).to(dtype)
    assert_close(
        build(all_distances, a, b)(a, b), [x.to(dtype) for x in all_distances(a.float(), b.float())]
    )


def test_a_zero_distance_by_matmul_is_no_nan():
    x = torch.randn(32, 64)
    assert build(lambda x: torch.cdist(x, x), x)(x).isfinite().all()


def test_an_exported_program_keeps_its_cdist():
    class Distances(torch.nn.Module):
        def forward(self, x):
            return torch.cdist(x, x + 1, 1), F.pdist(x)

    x = torch.randn(30, 4)
    assert_matches(torchkiln.compile(torch.export.export(Distances(), (x,))), Distances(), x)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: torch.cdist(x, x, -1), "non-negative p"),
        (lambda x: torch.cdist(x, x[:, :2]), "same number of columns"),
        (lambda x: F.pdist(x[None]), "2D tensors"),
        (lambda x: x.renorm(0, 0, 1), "non-positive"),
        (lambda x: x.renorm(2, 0, -1), "maxnorm"),
        (lambda x: F.pixel_shuffle(x[..., None], 2), "divisible"),
        (lambda x: F.pixel_unshuffle(x[None], 2), "divisible"),
        (lambda x: F.rms_norm(x, (4,)), "normalized_shape"),
        (lambda x: F.group_norm(x, 2), "divisible"),
        (lambda x: x.softmax(2), "out of range"),
    ],
)
def test_invalid_arguments_get_pytorchs_reason(call, reason):
    with pytest.raises(torchkiln.KilnError, match=reason):
        build(call, torch.randn(3, 3))


@pytest.mark.slow
@both_lowerings
def test_pdist_indices_are_exact_at_fifty_thousand_rows(portable):
    count = 50_000
    x = torch.arange(count, dtype=torch.float32)[:, None]
    result = build(lambda x: F.pdist(x, 1), x, portable=portable)(x.numpy())
    start = 0
    for row in range(count - 1):
        assert np.array_equal(
            result[start : start + count - 1 - row], x.numpy()[1 : count - row, 0]
        )
        start += count - 1 - row
