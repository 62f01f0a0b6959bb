"""Transforming a Winograd convolution's weights, G g Gᵀ, in f64 when the module starts.

The result is up to seven times the size of the weights.
"""

import functools
from dataclasses import replace

import numpy as np

from torchkiln.analysis.layout import Layout
from torchkiln.common.dtypes import F32, F64
from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import number
from torchkiln.ir.constants import constant
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.conv.winograd_forms import Form
from torchkiln.lowering.cpu.conv.winograd_tiles import WinogradTiling
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan


@functools.cache
def _factors(down: Form, across: Form) -> np.ndarray:
    """Returns the transform's matrix. It is cached, so that all layers share it as one weight."""
    return np.kron(down.weights, across.weights)


def plan(
    op: Conv, convolution: CpuLaunch, tiling: WinogradTiling, tile: RegisterTile, by_point: bool
) -> Plan:
    """Builds the kernel that transforms the weights.

    It reads `[panels, taps, inputs × columns]`, and writes `[panels, points, …]`, or if `by_point`
    `[points, panels, …]`.
    """
    launch, packed = convolution.another(), tile.encoding.pack_windows(op, tile.columns)
    launch.traits[:], launch.schedule = [by_point], None  # Only the types matter besides.
    panels, length = op.groups * packed.shape[1], op.weight.shape[-2] * tile.columns
    count = tiling.down.taps * tiling.across.taps
    taps = replace(launch.input(packed), layout=Layout.contiguous((panels, count, length)))
    factors = launch.input(constant(_factors(tiling.down, tiling.across)))
    outer = (tiling.points, panels) if by_point else (panels, tiling.points)
    points = launch.temporary(TensorType((*outer, length), F32))
    points = points.grouped([[1], [0], [2]]) if by_point else points

    def body(kernel: Kernel) -> None:
        (panel,), vectors, table = kernel.place, kernel.vectors, kernel[factors]
        for first in loop(0, kernel.size(length), tile.columns):
            for point in loop(0, tiling.points):
                for at in loop(first, first + tile.columns, vectors.lanes):
                    total = number(0, F64)
                    for tap in range(count):
                        factor = table.memory.element(table.at.offset([point, tap]))
                        total += kernel[taps].load([panel, tap, at]).to(F64) * factor
                    kernel[points].store([panel, point, at], total.to(F32))

    return Plan("winograd_weights", launch, [panels], body, at_start=True)
