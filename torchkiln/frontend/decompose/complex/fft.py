"""PyTorch's three kinds of FFT, as `kiln::fourier` along one axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompose.complex.arithmetic import Pair

aten = torch.ops.aten


@torch.library.custom_op("kiln::fourier", mutates_args=())
def _fourier(real: Tensor, imag: Tensor | None, sign: int, parts: int, count: int) -> Tensor:
    """Returns the unscaled DFT of rows `[B, n]`: `parts` parts of the first `count` frequencies."""
    signal = real if imag is None else torch.complex(real, imag)
    whole = torch.fft.fft(signal) if sign < 0 else torch.fft.ifft(signal, norm="forward")
    return torch.view_as_real(whole.resolve_conj()).mT[:, :parts, :count].contiguous()


_fourier.register_fake(lambda x, _imag, _sign, parts, count: x.new_empty(x.size(0), parts, count))


def _along(x: Sequence[Tensor], axis: int, sign: int, parts: int, count: Any) -> list[Tensor]:
    *batch, length = x[0].movedim(axis, -1).shape
    real, *imag = (part.movedim(axis, -1).reshape(math.prod(batch), length) for part in x)
    done = _fourier(real, imag[0] if imag else None, sign, parts, count)
    return [part.reshape(*batch, count).movedim(-1, axis) for part in done.unbind(1)]


def _scaled(x: Sequence[Tensor], lengths: Sequence[Any], normalization: int) -> list[Tensor]:
    """Normalizes a transform: by one, by the root of the number of points, or by that number."""
    return [
        part * math.prod(lengths) ** (-normalization / 2) if normalization else part for part in x
    ]


def _complex(x: Sequence[Tensor], axes: Sequence[int], normalization: int, forward: bool) -> Pair:
    for axis in axes:
        x = _along(x, axis, -1 if forward else 1, 2, x[0].size(axis))
    return Pair(*_scaled(x, [x[0].size(axis) for axis in axes], normalization))


def _of_reals(x: Tensor, axes: Sequence[int], normalization: int, is_halved: bool) -> Pair:
    length = x.size(axes[-1])
    last = _along([x], axes[-1], -1, 2, length // 2 + 1 if is_halved else length)
    real, imag = _complex(_scaled(last, [length], normalization), axes[:-1], normalization, True)
    # A bin that is its own mirror image is real. A rounding there would flip its angle.
    is_real = torch.ones((), dtype=torch.bool, device=x.device)
    for axis in axes:
        at = torch.arange(real.size(axis), device=x.device)
        is_real = is_real & (2 * at % x.size(axis) == 0).view(
            -1, *[1] * (x.dim() - 1 - axis % x.dim())
        )
    return Pair(real, imag.masked_fill(is_real, 0))


def _to_reals(x: Pair, axes: Sequence[int], normalization: int, length: Any) -> Tensor:
    """Computes a complex-to-real transform.

    Each frequency that has a mirror image counts twice, and the images count as zero.
    """
    half, at = length // 2 + 1, torch.arange(length, device=x.real.device)
    is_mirrored = (at > 0) & (2 * at != length)
    real, imag = (
        torch.constant_pad_nd(part.movedim(axes[-1], -1)[..., :half], (0, length - half))
        for part in _complex(x, axes[:-1], normalization, False)
    )
    doubled = [(real * 2).where(is_mirrored, real), (imag * 2).where(is_mirrored, 0)]
    (signal,) = _scaled(_along(doubled, -1, 1, 1, length), [length], normalization)
    return signal.movedim(-1, axes[-1])


GUARDS: dict[Any, Callable[..., Any]] = {
    aten._fft_c2c: _complex,
    aten._fft_r2c: _of_reals,
    aten._fft_c2r: _to_reals,
}
