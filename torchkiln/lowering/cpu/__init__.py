"""`kiln` ops as hand-scheduled vector kernels. What no kernel handles goes on to `portable`."""

from functools import partial

from torchkiln.dialect import (
    Attention,
    BlockMatmul,
    Broadcast,
    Conv,
    Distance,
    Fft,
    GroupedMatmul,
    Insert,
    Map,
    Matmul,
    Order,
    Pool,
    Recurrent,
    Scan,
    Scatter,
    Slice,
    Transpose,
)
from torchkiln.dialect.sequential import Nms
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.cpu import fft
from torchkiln.lowering.cpu.attention import decode, flash
from torchkiln.lowering.cpu.conv import (
    direct,
    pointwise_depthwise,
    windows,
    winograd,
    winograd_int8,
)
from torchkiln.lowering.cpu.elementwise import copies
from torchkiln.lowering.cpu.gemm import distance, grouped_matmul, int4_matmul, matmul
from torchkiln.lowering.cpu.sequential import nms, recurrent, scans, scatter, sort
from torchkiln.lowering.kernels.selection import Matcher, Selector
from torchkiln.lowering.kernels.views import as_reshape


def passes(choose: Selector, *, exact: bool, attends_in_bf16: bool) -> tuple[Pass, ...]:
    """Returns the kernel passes. They run backwards, so a kernel can read through earlier views."""
    convolutions: list[Matcher] = [direct.match, winograd_int8.match]
    convolutions += [] if exact else [winograd.match]
    decoding = Pass("cpu-decode-kernels", "Generate attention kernels for a single query")
    decoding.rewrite(Attention)(choose(decode.match))
    tiled = Pass(
        "cpu-tiled-kernels", "Generate convolution, matmul and attention kernels", backwards=True
    )
    tiled.rewrite(Conv)(choose(*convolutions, pointwise_depthwise.match, windows.match_depthwise))
    tiled.rewrite(Pool)(choose(windows.SlidingWindow))
    tiled.rewrite(Matmul)(choose(matmul.match))
    tiled.rewrite(GroupedMatmul)(choose(grouped_matmul.CpuGroupedMatmul))
    tiled.rewrite(BlockMatmul)(choose(int4_matmul.Int4Matmul))
    tiled.rewrite(Order)(choose(sort.plan))
    tiled.rewrite(Scan)(choose(scans.plan))
    tiled.rewrite(Recurrent)(choose(recurrent.RecurrentKernel))
    tiled.rewrite(Fft)(choose(fft.plan))
    tiled.rewrite(Nms)(choose(nms.plan))
    tiled.rewrite(Distance)(choose(distance.match))
    tiled.rewrite(Attention)(choose(partial(flash.FlashAttention, in_bf16=attends_in_bf16)))
    mapped = Pass(
        "cpu-map-kernels", "Generate kernels for kiln.map and kiln.scatter", backwards=True
    )
    mapped.rewrite(Map)(choose(copies.match_map))
    mapped.rewrite(Scatter)(choose(scatter.plan))
    copied = Pass(
        "cpu-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rewrite(Transpose, Slice, Broadcast)(as_reshape)
    copied.rewrite(Transpose, Slice, Broadcast, after=as_reshape)(choose(copies.match_view))
    copied.rewrite(Insert)(choose(copies.match_insert))
    return decoding, tiled, mapped, copied
