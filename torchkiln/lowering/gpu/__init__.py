"""`kiln` ops as kernels for any GPU. What none handles goes on to `portable`."""

from collections.abc import Mapping

from torchkiln.dialect import (
    Attention,
    BlockMatmul,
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
from torchkiln.lowering.gpu import (
    convolution,
    copies,
    decode_attention,
    distance,
    int4_gemv,
    long_rows,
    maps,
    matmul,
    scatter,
    windows,
)
from torchkiln.lowering.kernels.selection import Matcher, Selector
from torchkiln.lowering.kernels.views import as_reshape


def passes(name: str, choose: Selector, own: Mapping[type[Op], Matcher]) -> tuple[Pass, ...]:
    """Returns the kernel passes. They run backwards, so a kernel can read through earlier views.

    `own` are the matchers of one kind of GPU, which compete with those for all.
    """
    tiled = Pass(
        f"{name}-tiled-kernels",
        "Generate convolution, matmul and attention kernels",
        backwards=True,
    )
    common: dict[type[Op], list[Matcher]] = {
        Conv: [convolution.match, windows.match_depthwise],
        Pool: [windows.match_pool],
        Matmul: [matmul.match],
        BlockMatmul: [int4_gemv.match],
        Distance: [distance.match],
        Attention: [decode_attention.match],
    }
    for kind, matchers in common.items():
        tiled.rewrite(kind)(choose(*matchers, *[own[kind]] if kind in own else []))

    mapped = Pass(
        f"{name}-map-kernels", "Generate kernels for maps, scatters and concats", backwards=True
    )
    mapped.rewrite(Map)(choose(maps.match, long_rows.match))
    mapped.rewrite(Scatter)(choose(scatter.plan))
    mapped.rewrite(Concat)(choose(copies.plan_concat))

    copied = Pass(
        f"{name}-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rewrite(Transpose, Slice, Broadcast)(as_reshape)
    copied.rewrite(Transpose, Slice, Broadcast, after=as_reshape)(choose(copies.match_view))
    return tiled, mapped, copied
