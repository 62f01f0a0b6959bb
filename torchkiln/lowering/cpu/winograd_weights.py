"""G g Gᵀ, computed in f64 when the module starts. It is up to four times the weight's size."""

from collections.abc import Sequence
from dataclasses import replace

from torchkiln.analysis.layout import Layout
from torchkiln.common.dtypes import F32, F64
from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.tiles import Tile
from torchkiln.lowering.cpu.winograd_forms import Form
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan


def plan(op: Conv, convolution: CpuLaunch, form: Form, tile: Tile) -> Plan:
    """From `[panels, 9 taps, inputs × columns]` to `[panels, points, inputs × columns]`."""
    launch, packed = convolution.another(), tile.encoding.pack_windows(op, tile.columns)
    launch.traits = [form.weights]  # Nothing else of the op matters.
    panels, length = packed.shape[1], op.weight.shape[-2] * tile.columns
    taps = launch.input(packed)
    taps = replace(taps, layout=Layout.contiguous((panels, 9, length)))
    points = launch.temporary(TensorType((panels, form.points, length), F32))

    def transformed(three: Sequence[Scalar]) -> list[Scalar]:
        terms = ([x * factor for x, factor in zip(three, row) if factor] for row in form.weights)
        return [sum(rest, first) for first, *rest in terms]

    def body(kernel: Kernel) -> None:
        (panel,), vectors = kernel.place, kernel.vectors
        for at in loop(0, kernel.size(length), vectors.lanes):
            window = [kernel[taps].load([panel, tap, at]).to(F64) for tap in range(9)]
            columns = [vectors.evaluate(transformed(window[x::3])) for x in range(3)]
            for y, row in enumerate(zip(*columns)):
                for x, value in enumerate(vectors.evaluate(transformed(row))):
                    kernel[points].store([panel, y * form.span + x, at], value.to(F32))

    return Plan("winograd_weights", launch, [panels], body, at_start=True)
