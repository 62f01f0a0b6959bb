"""Operators that export must not look inside, because it would pin their dynamic sizes.

`cdist` guards on 25 rows, `pdist` reads sizes as plain integers, and a growing `resize_`
fails. While tracing, each is swapped for a custom op that only states its result.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchkiln.frontend.compat.private import pytree
from torchkiln.frontend.export.recurrent import NETWORKS

_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


@torch.library.custom_op("kiln::cdist", mutates_args=())
def _cdist(x1: torch.Tensor, x2: torch.Tensor, p: float, mode: int) -> torch.Tensor:
    wide = torch.promote_types(x1.dtype, torch.float32)  # Eager has no 16-bit kernel on CPU.
    return torch.cdist(x1.to(wide), x2.to(wide), p, _COMPUTE_MODES[mode]).to(x1.dtype)


@_cdist.register_fake
def _(x1: torch.Tensor, x2: torch.Tensor, p: float, mode: int) -> torch.Tensor:
    for name, x in (("X1", x1), ("X2", x2)):
        if x.dim() < 2:
            raise RuntimeError(f"cdist only supports at least 2D tensors, {name} got: {x.dim()}D")
        if not x.is_floating_point():
            raise RuntimeError(f"cdist only supports floating-point dtypes, {name} got: {x.dtype}")
    torch._check(p >= 0, lambda: "cdist only supports non-negative p values")
    torch._check(x1.dtype == x2.dtype, lambda: f"expected dtype {x1.dtype} but found {x2.dtype}")
    torch._check(
        x1.size(-1) == x2.size(-1),
        lambda: (
            f"X1 and X2 must have the same number of columns. X1: {x1.size(-1)} X2: {x2.size(-1)}"
        ),
    )
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return x1.new_empty((*batch, x1.size(-2), x2.size(-2)))


@torch.library.custom_op("kiln::pdist", mutates_args=())
def _pdist(x: torch.Tensor, p: float) -> torch.Tensor:
    return F.pdist(x.to(torch.promote_types(x.dtype, torch.float32)), p).to(x.dtype)


@_pdist.register_fake
def _(x: torch.Tensor, p: float) -> torch.Tensor:
    torch._check(x.dim() == 2, lambda: f"pdist only supports 2D tensors, got: {x.dim()}D")
    torch._check(x.is_floating_point(), lambda: "pdist only supports floating-point dtypes")
    torch._check(p >= 0, lambda: "pdist only supports non-negative p values")
    return x.new_empty((x.size(0) * (x.size(0) - 1) // 2,))


@torch.library.custom_op("kiln::resize", mutates_args=())
def _resize(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    result = x.new_zeros(shape)
    kept = min(x.numel(), result.numel())
    result.view(-1)[:kept] = x.flatten()[:kept]
    return result


@_resize.register_fake
def _(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return x.new_empty(shape)


def _call_cdist(
    x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: Any = None
) -> torch.Tensor:
    if isinstance(compute_mode, str):
        if compute_mode not in _COMPUTE_MODES:
            raise ValueError(f"{compute_mode} is not a valid value for compute_mode")
        compute_mode = _COMPUTE_MODES.index(compute_mode)
    return _cdist(x1, x2, float(p), compute_mode or 0)


def _call_pdist(input: torch.Tensor, p: float = 2.0) -> torch.Tensor:
    return _pdist(input, float(p))


def _narrow(input: torch.Tensor, dim: int, start: Any, length: Any) -> torch.Tensor:
    """Does `torch.narrow`, and reads a tensor `start` itself: export loses track of that number."""
    if _is_position(start):
        start = start.where(start >= 0, start + input.size(dim)).item()
        torch._check(start >= 0)
    return torch.narrow(input, dim, start, length)


def _pixel_unshuffle(input: torch.Tensor, downscale_factor: int) -> torch.Tensor:
    """Gives an empty image its documented shape. PyTorch's CPU kernel returns it unchanged."""
    result = torch.pixel_unshuffle(input, downscale_factor)
    if type(input) is not torch.Tensor or input.numel():
        return result
    *leading, channels, height, width = input.shape
    sides = (size // downscale_factor for size in (height, width))
    return result.view(*leading, channels * downscale_factor**2, *sides)


# Where PyTorch's kernel contradicts its own documentation, verification runs these instead.
CORRECTIONS: dict[Any, Callable[..., torch.Tensor]] = {
    torch.ops.aten.pixel_unshuffle.default: _pixel_unshuffle
}
SUBSTITUTES: dict[Any, Callable[..., torch.Tensor]] = {
    torch.cdist: _call_cdist,
    torch.ops.aten.cdist.default: _call_cdist,
    torch.ops.aten._cdist_forward.default: _call_cdist,
    torch.narrow: _narrow,
    torch.Tensor.narrow: _narrow,
    torch.pixel_unshuffle: _pixel_unshuffle,
    torch.pdist: _call_pdist,
    torch.ops.aten.pdist.default: _call_pdist,
    torch.ops.aten._pdist_forward.default: _call_pdist,
}


def _is_position(item: Any) -> bool:
    return (
        isinstance(item, torch.Tensor)
        and not item.dim()
        and item.dtype in (torch.int32, torch.int64)
    )


def _set_item(tensor: torch.Tensor, index: Any, value: Any) -> None:
    """Does `tensor[position] = value`.

    PyTorch would read a scalar position's value while it traces.
    """
    items = index if isinstance(index, tuple) else (index,)
    is_basic = all(_is_position(x) or type(x) in (int, slice, type(None), type(...)) for x in items)
    if not (is_basic and any(map(_is_position, items))):
        return torch.Tensor.__setitem__(tensor, index, value)
    view = tensor[tuple(slice(None) if _is_position(x) else x for x in items)]
    axes = [x for x in items if type(x) is not int]
    skipped = [None] * (view.dim() - len(axes) + 1)
    indices = [y for x in axes for y in (skipped if x is ... else [x if _is_position(x) else None])]
    value = (
        value.to(tensor.dtype) if isinstance(value, torch.Tensor) else tensor.new_full((), value)
    )
    while value.dim() > view.dim() - sum(map(_is_position, items)):
        value = value.view(value.shape[1:])
    torch.ops.aten.index_put_(view, indices, value)
    return None


class _KeepOpaque(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # A traced tensor cannot change size, so its later uses get the resized one instead.
        self._resized: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def current(self, nest: Any) -> Any:
        def latest(tensor: torch.Tensor) -> torch.Tensor:
            while id(tensor) in self._resized:
                tensor = self._resized[id(tensor)][1]
            return tensor

        if not self._resized:
            return nest
        return pytree.tree_map_only(torch.Tensor, latest, nest)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.current((args, kwargs or {}))
        if func in (torch.Tensor.resize_, torch.Tensor.resize_as_):
            tensor, *sizes = args
            shape = sizes[0] if len(sizes) == 1 else kwargs.get("size", sizes)
            shape = shape.shape if isinstance(shape, torch.Tensor) else shape
            result = _resize(tensor, list(shape) if isinstance(shape, Sequence) else [shape])
            self._resized[id(tensor)] = (tensor, result)
            return result
        if func is torch.Tensor.__setitem__:
            return _set_item(*args)
        if func in NETWORKS and torch.compiler.is_exporting():  # The oracle runs PyTorch's own.
            return NETWORKS[func](*args, **kwargs)
        return SUBSTITUTES.get(func, func)(*args, **kwargs)


@contextlib.contextmanager
def keeping_opaque(model: torch.nn.Module) -> Iterator[None]:
    """Swaps the operators in. Eager runs this way too, so that its `resize_` adds zeros."""
    mode = _KeepOpaque()
    with mode, model.register_forward_hook(lambda _model, _args, result: mode.current(result)):
        yield
