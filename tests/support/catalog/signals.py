"""Fourier transforms and complex arithmetic."""

import torch
from torch import fft, nn
from torch import view_as_complex as as_complex
from torch import view_as_real as as_real

from support.catalog import at_sizes


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(64.0), 0.5 ** torch.arange(4.0))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        return as_real(as_complex(x.unflatten(-1, (4, 2))) * self.turns[: x.size(0)]).flatten(1)


def round_trip(x):
    window = torch.hann_window(400)
    spectrum = torch.stft(x, 400, 160, window=window, return_complex=True)
    masked = spectrum * spectrum.abs().sigmoid()
    return spectrum.abs() ** 2, torch.istft(masked, 400, 160, window=window)


def arithmetic(x):
    z, w = as_complex(x), torch.complex(x[..., 1], x[..., 0] + 3)
    written = torch.zeros_like(z)
    written[:, 1:3] = z[:, :2] * 1j
    results = [
        *(z / w, 2 - z, z.conj() * w + x[..., 0], z.exp(), w.log(), z.sqrt(), z**2, w**-0.5),
        *(z.sin(), z @ w.mH, z.sum(0), z.mean(1), torch.where(z.real > 0, z, 2j), written),
        *(torch.cat([z, w]).flip(0), torch.polar(z.abs(), w.angle()), 1 / w, z.sgn()),
        *(torch.einsum("ij,ik->jk", z, w), z.chunk(2, 1)[1], x.to(torch.complex64) + 1j),
    ]
    return [as_real(y.resolve_conj()) for y in results], z.conj().imag * 1, z == w


def cases():
    def of(*shape):
        return lambda rows: torch.randn(rows, *shape)

    models = {
        "real": (lambda x: as_real(fft.rfft(x)), 512),
        "odd": (lambda x: fft.irfft(fft.rfft(x, 75, norm="ortho").conj(), 75), 70),
        "prime": (lambda x: as_real(fft.ifft(as_complex(x))), 257, 2),
        "three stages": (lambda x: as_real(fft.fft(x)), 4200),
        "planes": (lambda x: fft.irfft2(fft.rfft2(x) * x[..., :6]), 6, 10),
        "first axis": (lambda x: as_real(fft.fftshift(fft.fft(x, dim=1), 1)), 9, 3),
        "arithmetic": (arithmetic, 4, 2),
        "picked": (lambda x: as_real(fft.fft(x)[x > 0]), 6),
        "rotary": (Rotary(), 8),
    }
    found = {name: at_sizes(model, of(*shape), 3, 10) for name, (model, *shape) in models.items()}
    return found | {"stft": at_sizes(round_trip, lambda n: torch.randn(2, n), 1600, 2500)}
