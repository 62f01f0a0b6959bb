"""`kiln` ops as hand-scheduled vector kernels. What no kernel handles goes on to `portable`."""

from torchkiln.common.cpus import Machine
from torchkiln.dialect import (
    Attention,
    Broadcast,
    Conv,
    Distance,
    Map,
    Matmul,
    Pool,
    Scatter,
    Slice,
    Transpose,
)
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.cpu import (
    attention,
    convolution,
    copies,
    distance,
    maps,
    matmul,
    pointwise_depthwise,
    scatter,
    windows,
    winograd,
)
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.launch import Library


def passes(machine: Machine, *, exact: bool) -> tuple[Pass, ...]:
    """Each sweep runs backwards, so that a kernel can read through the views before it."""
    library = Library(machine, CpuLaunch)
    tiled = Pass(
        "cpu-tiled-kernels", "Generate convolution, matmul and attention kernels", backwards=True
    )
    tiled.rule(Conv)(library.rule(pointwise_depthwise.lower))
    tiled.rule(Conv)(library.rule(windows.depthwise))
    if not exact:
        tiled.rule(Conv)(library.rule(winograd.lower))
    tiled.rule(Conv)(library.rule(convolution.lower))
    tiled.rule(Pool)(library.rule(windows.pool))
    tiled.rule(Matmul)(library.rule(matmul.lower))
    tiled.rule(Distance)(library.rule(distance.lower))
    tiled.rule(Attention)(attention.for_one_query)
    tiled.rule(Attention)(library.rule(attention.lower))

    mapped = Pass(
        "cpu-map-kernels", "Generate kernels for kiln.map and kiln.scatter", backwards=True
    )
    mapped.rule(Map)(library.rule(copies.explicit))
    mapped.rule(Map)(library.rule(maps.lower))
    mapped.rule(Scatter)(library.rule(scatter.lower))

    copied = Pass(
        "cpu-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rule(Transpose, Slice, Broadcast)(library.rule(copies.of_view))
    return tiled, mapped, copied
