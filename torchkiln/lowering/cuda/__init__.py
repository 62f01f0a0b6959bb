"""`kiln` ops as kernels for NVIDIA cards from sm_80 on. What none handles goes on to `portable`."""

from functools import partial

from torchkiln.common.gpus import TensorCoreGpu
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
from torchkiln.lowering.cuda import attention, convolution, copies, distance, maps, matmul, windows
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.gpu import scatter
from torchkiln.lowering.kernels.dispatching import cheapest
from torchkiln.lowering.kernels.views import as_reshape


def passes(gpu: TensorCoreGpu) -> tuple[Pass, ...]:
    """Each sweep runs backwards, so that a kernel can read through the views before it."""
    choose = partial(cheapest, partial(CudaLaunch, gpu))
    tiled = Pass(
        "cuda-tiled-kernels", "Generate convolution, matmul and attention kernels", backwards=True
    )
    tiled.rewrite(Conv)(choose(convolution.plan, windows.depthwise))
    tiled.rewrite(Pool)(choose(windows.pool))
    tiled.rewrite(Matmul)(choose(matmul.plan))
    tiled.rewrite(Distance)(choose(distance.plan))
    tiled.rewrite(Attention)(choose(attention.plan))

    mapped = Pass(
        "cuda-map-kernels", "Generate kernels for maps, scatters and concats", backwards=True
    )
    mapped.rewrite(Map)(choose(maps.plan))
    mapped.rewrite(Scatter)(choose(scatter.plan))
    mapped.rewrite(Concat)(choose(copies.plan_concat))

    copied = Pass(
        "cuda-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rewrite(Transpose, Slice, Broadcast)(as_reshape)
    copied.rewrite(Transpose, Slice, Broadcast, after=as_reshape)(choose(copies.plan_view))
    return tiled, mapped, copied
