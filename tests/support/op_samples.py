"""PyTorch's own operator samples, compiled and compared with eager."""

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from support.helpers import Function, assert_close, build

OPS = {op.full_name: op for op in op_db}


def samples_of(name, dtype=torch.float32):
    torch.manual_seed(0)
    return list(OPS[name].sample_inputs("cpu", dtype))


def _as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def as_model(name, sample):
    """A function of the sample's tensors, and those tensors."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, spec)
        return pytree.tree_map_only(torch.Tensor, _as_real, OPS[name].op(first, *args, **kwargs))

    return function, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def check_samples(name, samples, **options):
    """All in one module, which is quicker than one each."""
    models = [as_model(name, sample) for sample in samples]

    def function(*groups):
        return [model(*tensors) for (model, _), tensors in zip(models, groups)]

    def inputs():
        return [[tensor.clone() for tensor in tensors] for _, tensors in models]

    module = build(Function(function), *inputs(), **options)
    for ours, theirs in zip(module(*inputs()), function(*inputs()), strict=True):
        # With no tensor among the inputs, the outputs are NumPy's.
        assert_close(pytree.tree_map(_as_torch, ours), theirs)


def _as_torch(value):
    return torch.from_numpy(value) if type(value).__module__ == "numpy" else value
