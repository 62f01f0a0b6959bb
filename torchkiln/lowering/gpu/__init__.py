"""`kiln` ops as kernels for any GPU. What none handles goes on to `portable`."""

from collections.abc import Callable
from functools import partial

from torchkiln.dialect import (
    Attention,
    Broadcast,
    Concat,
    Conv,
    Distance,
    Map,
    Matmul,
    Op,
    Pool,
    Scatter,
    Slice,
    Transpose,
)
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.gpu import convolution, copies, distance, maps, matmul, scatter, windows
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.kernels.dispatch import Planner, cheapest
from torchkiln.lowering.kernels.views import as_reshape


def passes(name: str, launch: Callable[[Op], GpuLaunch], attention: Planner) -> tuple[Pass, ...]:
    """Each sweep runs backwards, so that a kernel can read through the views before it."""
    choose = partial(cheapest, launch)
    tiled = Pass(
        f"{name}-tiled-kernels",
        "Generate convolution, matmul and attention kernels",
        backwards=True,
    )
    tiled.rewrite(Conv)(choose(convolution.plan, windows.depthwise))
    tiled.rewrite(Pool)(choose(windows.pool))
    tiled.rewrite(Matmul)(choose(matmul.plan))
    tiled.rewrite(Distance)(choose(distance.plan))
    tiled.rewrite(Attention)(choose(attention))

    mapped = Pass(
        f"{name}-map-kernels", "Generate kernels for maps, scatters and concats", backwards=True
    )
    mapped.rewrite(Map)(choose(maps.plan))
    mapped.rewrite(Scatter)(choose(scatter.plan))
    mapped.rewrite(Concat)(choose(copies.plan_concat))

    copied = Pass(
        f"{name}-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rewrite(Transpose, Slice, Broadcast)(as_reshape)
    copied.rewrite(Transpose, Slice, Broadcast, after=as_reshape)(choose(copies.plan_view))
    return tiled, mapped, copied
