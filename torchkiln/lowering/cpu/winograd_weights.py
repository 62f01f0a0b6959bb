"""G g Gᵀ, computed in f64 when the module starts. It is up to four times the weight's size."""

import functools
from dataclasses import replace

import numpy as np

from torchkiln.analysis.layout import Layout
from torchkiln.common.dtypes import F32, F64
from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import number
from torchkiln.ir.constants import constant
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.tiles import Tile
from torchkiln.lowering.cpu.winograd_forms import Form
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_TAPS = 9


@functools.cache
def _factors(form: Form) -> np.ndarray:
    """One array, so that it is one weight."""
    return np.kron(form.weights, form.weights)


def plan(op: Conv, convolution: CpuLaunch, form: Form, tile: Tile) -> Plan:
    """From `[panels, 9 taps, inputs × columns]` to `[panels, points, inputs × columns]`."""
    launch, packed = convolution.another(), tile.encoding.pack_windows(op, tile.columns)
    launch.traits.clear()  # Nothing of the op matters but these types.
    panels, length = packed.shape[1], op.weight.shape[-2] * tile.columns
    taps = replace(launch.input(packed), layout=Layout.contiguous((panels, _TAPS, length)))
    factors = launch.input(constant(_factors(form)))
    points = launch.temporary(TensorType((panels, form.points, length), F32))

    def body(kernel: Kernel) -> None:
        (panel,), vectors, table = kernel.place, kernel.vectors, kernel[factors]
        for first in loop(0, kernel.size(length), tile.columns):
            for point in loop(0, form.points):
                for at in loop(first, first + tile.columns, vectors.lanes):
                    total = number(0, F64)
                    for tap in range(_TAPS):
                        factor = table.memory.element(table.at.offset([point, tap]))
                        total += kernel[taps].load([panel, tap, at]).to(F64) * factor
                    kernel[points].store([panel, point, at], total.to(F32))

    return Plan("winograd_weights", launch, [panels], body, at_start=True)
