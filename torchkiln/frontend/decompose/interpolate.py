"""`interpolate` as eager computes it on the CPU, with no branch on a size.

PyTorch's own decompositions miss eager's special cases, and branch on whether a size is 1.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_MOST_SMALL_OUTPUT = 128  # Height plus width. Up to it, eager's 2-D nearest takes another route.


def _number(value: Any, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device=like.device)


def _ratio(x: Tensor, old: Any, new: Any, scale: float | None, dtype: torch.dtype) -> Tensor:
    if scale is not None and scale > 0:
        return _number(1 / scale, x, dtype)
    return _number(old, x, dtype) / _number(new, x, dtype)


def _along(vector: Tensor, axis: int, count: int) -> Tensor:
    return vector.reshape(vector.size(0), *[1] * (count - 1 - axis))


def _nearest(centre: float, x: Tensor, sizes: Sequence[Any], *scales: float | None) -> Tensor:
    indices = []
    for axis, (old, new, scale) in enumerate(itertools.zip_longest(x.shape[2:], sizes, scales)):
        at = torch.arange(new, device=x.device)
        index = ((at.float() + centre) * _ratio(x, old, new, scale, torch.float32)).long()
        if scale is not None and len(sizes) == 2 and not centre:
            is_small, length = _number(sum(sizes), x) <= _MOST_SMALL_OUTPUT, _number(new, x)
            index = torch.where(is_small & (length == old), at, index)
            index = torch.where(is_small & (length == 2 * old), at // 2, index)
        indices.append(_along(index.clamp(max=old - 1), axis, len(sizes)))
    return aten._unsafe_index(x, [None, None, *indices])


def _linear(x: Tensor, sizes: Sequence[Any], aligns: bool, *scales: float | None) -> Tensor:
    """Resizes one axis at a time, from the last. That is eager's order of arithmetic too."""
    real, steps = torch.promote_types(x.dtype, torch.float32), []
    for axis, (old, new, scale) in enumerate(itertools.zip_longest(x.shape[2:], sizes, scales)):
        at = torch.arange(new, device=x.device).to(real)
        if aligns:
            source = at * _ratio(x, old - 1, torch.sym_max(new - 1, 1), None, real)
        else:
            source = ((at + 0.5) * _ratio(x, old, new, scale, real) - 0.5).clamp(min=0)
        # Between equal sizes eager copies, whatever the scale.
        copies = _number(new, x) == old
        source = torch.where(copies, at, source)
        first = source.long().clamp(max=old - 1)
        second = torch.where(copies, first, (first + 1).clamp(max=old - 1))
        steps.append((axis, first, second, (source - first).clamp(0, 1)))
    result = x
    for axis, first, second, fraction in reversed(steps):
        a, b = (aten._unsafe_index(result, [None] * (2 + axis) + [at]) for at in (first, second))
        fraction = _along(fraction, axis, len(sizes))
        result = a.to(real) * (1 - fraction) + b.to(real) * fraction
    return result.to(x.dtype)


def _by_factors(resize: Callable[..., Tensor], x: Tensor, sizes: Any, *rest: Any) -> Tensor:
    """Adapts a resize to the `vec` overloads, which take either sizes or factors."""
    *aligns, factors = rest
    if sizes is None:
        pairs = zip(x.shape[2:], factors)
        sizes = [n * int(k) if k == int(k) else torch.sym_int(n * k) for n, k in pairs]
    return resize(x, sizes, *aligns, *(factors or ()))


_RESIZES = {f"upsample_nearest{rank}d": partial(_nearest, 0.0) for rank in (1, 2, 3)}
_RESIZES |= {f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)}
_RESIZES |= {f"upsample_{x}": partial(_linear) for x in ("linear1d", "bilinear2d", "trilinear3d")}

DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {}
for _name, _resize in _RESIZES.items():
    DECOMPOSITIONS[getattr(aten, _name).default] = _resize
    DECOMPOSITIONS[getattr(aten, _name).vec] = partial(_by_factors, _resize)
