"""Applying `--input` and `--dynamic` to example inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.shape_options import DynamicAxis, InputShape
from torchkiln.frontend.dtypes import TORCH_DTYPES


def require_input(name: str, inputs: Mapping[str, Any]) -> None:
    if name not in inputs:
        raise KilnError(f"the model has no tensor input '{name}'. {did_you_mean(name, inputs)}")


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeats the example's own values, which are valid ones for the model."""
    flat = tensor.flatten() if tensor.numel() else tensor.new_zeros(1)
    count = torch.Size(shape).numel()
    return flat.repeat(-(-count // len(flat)))[:count].reshape(shape)


def example_for(wanted: InputShape, given: torch.Tensor | None) -> torch.Tensor:
    dtype = (
        TORCH_DTYPES[wanted.dtype]
        if wanted.dtype
        else torch.float32
        if given is None
        else given.dtype
    )
    if given is not None and not (dtype.is_floating_point and given.is_floating_point()):
        return resized(given, wanted.shape).to(dtype)
    if dtype.is_floating_point:
        return torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    return torch.ones(wanted.shape, dtype=dtype)


def require_axis(axis: DynamicAxis, rank: int) -> None:
    if axis.axis >= rank:
        raise KilnError(f"input '{axis.name}' has {rank} axes, so it has no axis {axis.axis}.")


def example_size(size: int, axis: DynamicAxis) -> int:
    """Returns a size for the example that is at least 2: export takes 0 and 1 to be static."""
    return min(max(size, axis.minimum, 2), axis.maximum or 1 << 62)


def dimension(axis: DynamicAxis) -> Any:
    """Returns a `Dim` without a name, which lets export find equal and divisible sizes by
    itself.
    """
    return Dim.DYNAMIC(min=axis.minimum, max=axis.maximum)
