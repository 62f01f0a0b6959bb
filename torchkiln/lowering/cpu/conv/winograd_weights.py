"""Transforming a Winograd convolution's weights, G g Gᵀ, when the module starts.

The result has up to seven times as many elements as the weights.
"""

import functools
from dataclasses import replace
from typing import cast

import numpy as np

from torchkiln.analysis.layout import Layout
from torchkiln.common.dtypes import F32, I16
from torchkiln.dialect.scalar import number
from torchkiln.ir.constants import constant
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cpu.conv.winograd_forms import Form
from torchkiln.lowering.cpu.conv.winograd_tiles import WinogradTiling
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan


@functools.cache
def _factors(down: Form, across: Form) -> np.ndarray:
    """Returns the transform's matrix. It is cached, so that all layers share it as one weight."""
    return np.kron(down.weights, across.weights)


def plan(packed: Tensor, convolution: CpuLaunch, tiling: WinogradTiling, by_point: bool) -> Plan:
    """Builds the kernel that transforms the weights, in f64 or in 16-bit integers.

    `packed` is `[groups, panels, taps × steps, …]`. The kernel writes `[panels, points, …]`, or if
    `by_point` `[points, panels, …]`.
    """
    launch, count = convolution.another(), tiling.down.taps * tiling.across.taps
    launch.traits[:], launch.schedule = [by_point], None  # Only the types matter besides.
    panels, length = product(packed.shape[:2]), product(packed.shape[2:]) // count
    step = cast(int, product(packed.shape[3:]))
    taps = replace(launch.input(packed), layout=Layout.contiguous((panels, count, length)))
    factors = launch.input(constant(_factors(tiling.down, tiling.across)))
    outer = (tiling.points, panels) if by_point else (panels, tiling.points)
    points = launch.temporary(TensorType((*outer, length), F32 if factors.dtype.is_float else I16))
    points = points.grouped([[1], [0], [2]]) if by_point else points

    def body(kernel: Kernel) -> None:
        (panel,), vectors, table = kernel.place, kernel.vectors, kernel[factors]
        for first in loop(0, kernel.size(length), step):
            for point in loop(0, tiling.points):
                for at in loop(first, first + step, vectors.lanes):
                    total = number(0, factors.dtype)
                    for tap in range(count):
                        factor = table.memory.element(table.at.offset([point, tap]))
                        total += kernel[taps].load([panel, tap, at]).to(factors.dtype) * factor
                    kernel[points].store([panel, point, at], total.to(points.dtype))

    return Plan("winograd_weights", launch, [panels], body, at_start=True)
