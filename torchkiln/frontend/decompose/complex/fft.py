"""PyTorch's three kinds of FFT, as `kiln::fourier` along one axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompose.complex.arithmetic import Pair

aten = torch.ops.aten
_UNSCALED = 0


@torch.library.custom_op("kiln::fourier", mutates_args=())
def _fourier(
    real: Tensor, imag: Tensor | None, length: int, sign: int, parts: int, count: int
) -> Tensor:
    """Computes what the op `kiln.fft` does."""
    signal = real if imag is None else torch.complex(real, imag)
    if sign < 0:
        whole = torch.fft.fft(signal, length, dim=1)
    else:
        whole = torch.fft.ifft(signal, length, dim=1, norm="forward")
    both = torch.view_as_real(whole.resolve_conj()).movedim(-1, 0)
    return both[:parts, :, :count].contiguous()


@_fourier.register_fake
def _(x: Tensor, _imag: Any, _length: int, _sign: int, parts: int, count: int) -> Tensor:
    return x.new_empty(parts, x.size(0), count, x.size(2))


def _along(
    x: Sequence[Tensor], axis: int, length: Any, sign: int, parts: int, count: Any
) -> list[Tensor]:
    axis %= x[0].dim()
    before, after = x[0].shape[:axis], x[0].shape[axis + 1 :]
    real, *imag = (y.reshape(math.prod(before), y.size(axis), math.prod(after)) for y in x)
    done = _fourier(real, imag[0] if imag else None, length, sign, parts, count)
    return [part.reshape(*before, count, *after) for part in done.unbind(0)]


def _scaled(x: Sequence[Tensor], lengths: Sequence[Any], normalization: int) -> list[Tensor]:
    """Normalizes a transform: by one, by the root of the number of points, or by that number."""
    return [
        part * math.prod(lengths) ** (-normalization / 2) if normalization else part for part in x
    ]


def _positions(x: Tensor, axis: int) -> Tensor:
    """Counts along one axis, in a shape that broadcasts to that of `x`."""
    after = x.dim() - 1 - axis % x.dim()
    return torch.arange(x.size(axis), device=x.device).view(-1, *[1] * after)


def _complex(x: Sequence[Tensor], axes: Sequence[int], normalization: int, forward: bool) -> Pair:
    for axis in axes:
        x = _along(x, axis, x[0].size(axis), -1 if forward else 1, 2, x[0].size(axis))
    return Pair(*_scaled(x, [x[0].size(axis) for axis in axes], normalization))


def _of_reals(x: Tensor, axes: Sequence[int], normalization: int, is_halved: bool) -> Pair:
    length = x.size(axes[-1])
    last = _along([x], axes[-1], length, -1, 2, length // 2 + 1 if is_halved else length)
    whole = _complex(last, axes[:-1], _UNSCALED, True)
    real, imag = _scaled(whole, [x.size(axis) for axis in axes], normalization)
    # A bin that is its own mirror image is real. A rounding there would flip its angle.
    is_real = torch.ones((), dtype=torch.bool, device=x.device)
    for axis in axes:
        is_real = is_real & (2 * _positions(real, axis) % x.size(axis) == 0)
    return Pair(real, imag.masked_fill(is_real, 0))


def _to_reals(x: Pair, axes: Sequence[int], normalization: int, length: Any) -> Tensor:
    """Computes a complex-to-real transform.

    Each frequency that has a mirror image counts twice, and the images count as zero.
    """
    axis, half = axes[-1], length // 2 + 1
    halves = [y.narrow(axis, 0, half) for y in _complex(x, axes[:-1], _UNSCALED, False)]
    real, imag = _scaled(halves, [length, *map(x.real.size, axes[:-1])], normalization)
    at = _positions(real, axis)
    is_mirrored = (at > 0) & (2 * at != length)
    doubled = [(real * 2).where(is_mirrored, real), (imag * 2).where(is_mirrored, 0)]
    return _along(doubled, axis, length, 1, 1, length)[0]


GUARDS: dict[Any, Callable[..., Any]] = {
    aten._fft_c2c: _complex,
    aten._fft_r2c: _of_reals,
    aten._fft_c2r: _to_reals,
}
