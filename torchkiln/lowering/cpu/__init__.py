"""`kiln` ops as hand-scheduled vector kernels. What no kernel handles goes on to `portable`."""

from functools import partial

from torchkiln.common.cpus import Machine
from torchkiln.dialect import (
    Attention,
    BlockMatmul,
    Broadcast,
    Conv,
    Distance,
    Insert,
    Map,
    Matmul,
    Order,
    Pool,
    Recurrent,
    Scan,
    Scatter,
    Slice,
    Suppress,
    Transpose,
)
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.cpu.attention import decode, flash
from torchkiln.lowering.cpu.conv import (
    direct,
    pointwise_depthwise,
    windows,
    winograd,
    winograd_forms,
)
from torchkiln.lowering.cpu.elementwise import copies
from torchkiln.lowering.cpu.gemm import distance, int4_matmul, matmul
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.sequential import nms, recurrent, scans, scatter, sort
from torchkiln.lowering.kernels.dispatch import cheapest
from torchkiln.lowering.kernels.views import as_reshape


def passes(machine: Machine, *, exact: bool) -> tuple[Pass, ...]:
    """Each sweep runs backwards, so that a kernel can read through the views before it."""
    choose = partial(cheapest, partial(CpuLaunch, machine))
    transformed = [] if exact else [partial(winograd.plan, span) for span in winograd_forms.SPANS]
    decoding = Pass("cpu-one-query-kernels", "Generate attention kernels for a single query")
    decoding.rewrite(Attention)(choose(decode.plan))

    tiled = Pass(
        "cpu-tiled-kernels", "Generate convolution, matmul and attention kernels", backwards=True
    )
    tiled.rewrite(Conv)(
        choose(direct.plan, *transformed, pointwise_depthwise.plan, windows.depthwise)
    )
    tiled.rewrite(Pool)(choose(windows.pool))
    tiled.rewrite(Matmul)(choose(matmul.plan))
    tiled.rewrite(BlockMatmul)(choose(int4_matmul.plan))
    tiled.rewrite(Order)(choose(sort.plan))
    tiled.rewrite(Scan)(choose(scans.plan))
    tiled.rewrite(Recurrent)(choose(recurrent.plan))
    tiled.rewrite(Suppress)(choose(nms.plan))
    tiled.rewrite(Distance)(choose(distance.plan))
    tiled.rewrite(Attention)(choose(flash.plan))

    mapped = Pass(
        "cpu-map-kernels", "Generate kernels for kiln.map and kiln.scatter", backwards=True
    )
    mapped.rewrite(Map)(choose(copies.plan_map))
    mapped.rewrite(Scatter)(choose(scatter.plan))

    copied = Pass(
        "cpu-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rewrite(Transpose, Slice, Broadcast)(as_reshape)
    copied.rewrite(Transpose, Slice, Broadcast, after=as_reshape)(choose(copies.plan_view))
    copied.rewrite(Insert)(choose(copies.plan_insert))
    return decoding, tiled, mapped, copied
