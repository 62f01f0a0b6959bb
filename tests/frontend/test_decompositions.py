import pytest
import torch
from support.helpers import Function, check

import torchkiln


@torch.library.custom_op("kiln_tests::twice", mutates_args=())
def twice(x: torch.Tensor, shift: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2 + shift)


twice.register_fake(lambda x, shift: torch.empty_like(x))
PACKET, X = torch.ops.kiln_tests.twice, torch.arange(6.0).view(2, 3)


def model(x):
    return twice(x.sin(), 3.0).sum(1)


@pytest.mark.parametrize("key", [twice, PACKET, PACKET.default])
def test_a_custom_op_by_any_of_its_names(key):
    check(model, X, decompositions={key: lambda x, shift: x + x + shift})


def test_the_refusal_has_the_line_and_the_remedy():
    with pytest.raises(torchkiln.KilnError, match=r"(?s)twice ×1 at test_decomp.*decompositions="):
        check(model, X)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({twice: lambda x, shift: x + shift}, "differs from eager"),
        ({twice: lambda x, shift: x.nothing}, r"decompose the model at test_decompositions\.py"),
        ({torch.sin: torch.cos}, "must map an op"),
        ([twice], "must be a dict"),
    ],
)
def test_a_bad_decomposition(table, message):
    with pytest.raises(torchkiln.KilnError, match=message):
        torchkiln.compile(Function(model), (X,), decompositions=table)
