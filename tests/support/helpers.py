"""What the tests share."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

import torchkiln

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def build(model, *args, dynamic=None, **options):
    """Compile a module or a function, leaving the comparison with eager to the test."""
    if not isinstance(model, torch.nn.Module):
        model, dynamic = Function(model), dynamic and (dynamic,)
    options = {"verify": False, "samples": False, **options}
    return torchkiln.compile(model, args, dynamic_shapes=dynamic, **options)


def assert_close(actual, expected, tolerance=None):
    """A float may differ by the tolerance times its own size plus a typical one.

    That is never more than the tolerance times the largest.
    """
    ours, theirs = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(ours) == len(theirs)
    for mine, wanted in zip(ours, theirs):
        if not isinstance(wanted, torch.Tensor):
            assert mine == wanted
            continue
        limit = (tolerance or TOLERANCES[wanted.dtype]) if wanted.is_floating_point() else 0
        sizes = wanted[wanted.isfinite()].double().abs()
        largest = float(sizes.max()) if sizes.numel() else 0
        usual = sizes[sizes > 0]
        typical = float(usual.kthvalue(-(-9 * len(usual) // 10)).values) if len(usual) else 0
        for relative, absolute in ((0, largest), (limit, typical)):
            torch.testing.assert_close(
                mine, wanted, rtol=relative, atol=limit * absolute, equal_nan=True
            )


def assert_matches(module, model, *args, tolerance=None):
    with torch.no_grad():
        assert_close(module(*copy.deepcopy(args)), model(*copy.deepcopy(args)), tolerance)


def check(model, *args, tolerance=None, **options):
    """Compile, compare with eager on the example, and return the module."""
    module = build(model, *args, **options)
    assert_matches(module, model, *args, tolerance=tolerance)
    return module


def randomized(model):
    """In eval mode, with statistics and scales that are not the defaults, which hide mistakes."""
    with torch.no_grad():
        for layer in model.modules():
            if "Norm" in type(layer).__name__:
                for name, tensor in layer.state_dict().items():
                    if tensor.is_floating_point():
                        positive = name in ("running_var", "weight")
                        tensor.copy_(torch.rand(tensor.shape) + (0.5 if positive else -0.5))
    return model.eval()


def slow(*values):
    """A case that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
