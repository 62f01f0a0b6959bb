"""From `kiln` ops to IR that IREE compiles."""

from functools import partial

from torchkiln.common.cpus import Level
from torchkiln.common.gpus import Gpu, TensorCoreGpu
from torchkiln.common.options import Options
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering import cpu, gpu, maths, portable
from torchkiln.lowering.cuda import attention as cuda_attention
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.gpu import attention as gpu_attention
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.host import ops
from torchkiln.passes import BEFORE_CPU_KERNELS
from torchkiln.passes.legalize import expand
from torchkiln.passes.legalize.scatters import protect_scatters

_FIRST: tuple[Pass, ...] = (protect_scatters(maps_may_move=True), ops.PASS)
PORTABLE = (*_FIRST, *portable.passes(maths.FOR_CPU))


def for_cpu(level: Level, options: Options) -> tuple[Pass, ...]:
    """Our CPU kernels where they apply, and the portable lowering for the rest."""
    if options.portable:
        return PORTABLE
    decoding, tiled, *mapped = cpu.passes(options.machine or level.machine, exact=options.exact)
    # An op that has no kernel of its own may still expand into ops that have.
    kernels = (decoding, expand.ONE_QUERY, tiled, expand.PASS, tiled, expand.EPILOGUES, *mapped)
    return (
        protect_scatters(maps_may_move=False),
        *BEFORE_CPU_KERNELS,
        ops.PASS,
        *kernels,
        *portable.passes(maths.FOR_CPU),
    )


def for_gpu(hardware: Gpu, options: Options) -> tuple[Pass, ...]:
    if options.portable:
        return (*_FIRST, *portable.passes(maths.FOR_GPU))
    hardware = options.gpu or hardware
    if isinstance(hardware, TensorCoreGpu):
        tiled, *mapped = gpu.passes("cuda", partial(CudaLaunch, hardware), cuda_attention.plan)
        first = _FIRST
    else:
        tiled, *mapped = gpu.passes("gpu", partial(GpuLaunch, hardware), gpu_attention.plan)
        first = (*_FIRST, expand.ONE_QUERY)
    return (*first, tiled, expand.PASS, tiled, *portable.passes(maths.FOR_GPU, mapped))
