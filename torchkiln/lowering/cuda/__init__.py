"""`kiln` ops as kernels for NVIDIA cards from sm_80 on. What none handles goes on to `portable`."""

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
from torchkiln.lowering.kernels.launch import Library


def passes(gpu: TensorCoreGpu) -> tuple[Pass, ...]:
    """Each sweep runs backwards, so that a kernel can read through the views before it."""
    library = Library(gpu, CudaLaunch)
    tiled = Pass(
        "cuda-tiled-kernels", "Generate convolution, matmul and attention kernels", backwards=True
    )
    tiled.rule(Conv)(library.rule(windows.depthwise))
    tiled.rule(Conv)(library.rule(convolution.lower))
    tiled.rule(Pool)(library.rule(windows.pool))
    tiled.rule(Matmul)(library.rule(matmul.lower))
    tiled.rule(Distance)(library.rule(distance.lower))
    tiled.rule(Attention)(library.rule(attention.lower))

    mapped = Pass(
        "cuda-map-kernels", "Generate kernels for maps, scatters and concats", backwards=True
    )
    mapped.rule(Map)(library.rule(copies.explicit))
    mapped.rule(Map)(library.rule(maps.lower))
    mapped.rule(Scatter)(library.rule(scatter.lower))
    mapped.rule(Concat)(library.rule(copies.concat))

    copied = Pass(
        "cuda-copy-kernels", "Copy the views that nothing could read through", backwards=True
    )
    copied.rule(Transpose, Slice, Broadcast)(library.rule(copies.of_view))
    return tiled, mapped, copied
