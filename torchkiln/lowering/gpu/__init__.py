"""`kiln` ops as kernels for any GPU. What none handles goes on to `portable`."""

from torchkiln.dialect import (
    Attention,
    Broadcast,
    Concat,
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
from torchkiln.lowering.gpu import convolution, copies, distance, maps, matmul, scatter, windows
from torchkiln.lowering.kernels.selection import Matcher, Selector
from torchkiln.lowering.kernels.views import as_reshape


def passes(name: str, choose: Selector, attention: Matcher) -> tuple[Pass, ...]:
    """Returns the kernel passes. They run backwards, so a kernel can read through earlier views."""
    tiled = Pass(
        f"{name}-tiled-kernels",
        "Generate convolution, matmul and attention kernels",
        backwards=True,
    )
    tiled.rewrite(Conv)(choose(convolution.match, windows.match_depthwise))
    tiled.rewrite(Pool)(choose(windows.match_pool))
    tiled.rewrite(Matmul)(choose(matmul.match))
    tiled.rewrite(Distance)(choose(distance.match))
    tiled.rewrite(Attention)(choose(attention))

    mapped = Pass(
        f"{name}-map-kernels", "Generate kernels for maps, scatters and concats", backwards=True
    )
    mapped.rewrite(Map)(choose(maps.match))
    mapped.rewrite(Scatter)(choose(scatter.plan))
    mapped.rewrite(Concat)(choose(copies.plan_concat))

    copied = Pass(
        f"{name}-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rewrite(Transpose, Slice, Broadcast)(as_reshape)
    copied.rewrite(Transpose, Slice, Broadcast, after=as_reshape)(choose(copies.match_view))
    return tiled, mapped, copied
