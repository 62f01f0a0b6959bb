"""Noticing the tiles that Winograd's method would get wrong, so that they are computed directly.

Its transforms mix all of a tile's pixels, and rely on the unwanted ones cancelling again. A NaN or
an infinity never cancels, and a very large value leaves its rounding error behind. So a tile's
energy is compared with that of a few probe pixels, one of which lies in each output's window.
"""

import math

import numpy as np

from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import Scalar, select
from torchkiln.ir.constants import derive
from torchkiln.ir.index import Index
from torchkiln.lowering.cpu.conv.winograd_forms import Form
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.vectors import Mask

# The most that a tile's root energy may be, as a multiple of a probe's, if the transforms did not
# amplify rounding. At that, the error of the worst place stays within the limit for f32.
_MOST_RATIO = 8000.0
_LEAST_IMPORTANCE = 1e-12  # Not zero, which would turn an infinite energy into a NaN.


def _growth(form: Form) -> float:
    """Returns how much the transforms along one axis amplify one pixel's rounding error, as
    measured.
    """
    return 15 if form.span > 6 else 4.5 if form.span > 4 else 1


def _importances(weight: np.ndarray, groups: int, lanes: int) -> np.ndarray:
    """Returns how much each input channel adds to the outputs' energy."""
    inputs, outputs = weight.shape[-2:]
    taps = weight.reshape(-1, inputs, groups, outputs // groups)
    energies = np.einsum("tigo,tigo->gi", taps, taps, dtype=np.float64).ravel()
    with np.errstate(invalid="ignore"):
        shares = np.fmax(energies / energies.max(), _LEAST_IMPORTANCE)
    return np.pad(shares, (0, -len(shares) % lanes)).astype(np.float32)


class Energies:
    """Sums of squares over the channels, each weighted by its importance."""

    def __init__(self, op: Conv, launch: CpuLaunch, down: Form, across: Form) -> None:
        lanes, self._is_grouped = launch.machine.lanes, op.groups > 1
        key = ("importances", op.groups, lanes)
        self._weights = launch.input(derive(key, [op.weight], lambda x: _importances(x, *key[1:])))
        self._limit = (_MOST_RATIO / _growth(down) / _growth(across)) ** 2

    def added(
        self, kernel: Kernel, total: Scalar, pixels: list[Scalar], at: Index, mask: Mask
    ) -> Scalar:
        """Adds to `total` the energy in one vector of channels of each of the `pixels`."""
        vectors = kernel.vectors
        squares = vectors.now(pixels[0] * pixels[0])
        for pixel in pixels[1:]:
            squares = vectors.fma(pixel, pixel, squares)
        squares = squares if mask is None else select(mask, squares, 0)
        return vectors.fma(squares, kernel[self._weights].memory.load(at), total)

    def is_unsafe(self, whole: Scalar, least: Scalar) -> Scalar:
        """Returns whether a tile has an outlier, from its energy and that of its weakest probe.

        The weakest probe's energy is NaN only if every probe's is.
        """
        is_safe = (whole <= least * self._limit) & (whole < math.inf)
        # With a NaN in every window, every output is rightly NaN.
        return ~is_safe if self._is_grouped else ~(is_safe | least.is_nan())


def probes_along(form: Form) -> range:
    return range(form.taps - 1, form.span, form.taps)


def weaker(first: Scalar, second: Scalar) -> Scalar:
    return select((second < first) | first.is_nan(), second, first)
