"""From `kiln` ops to IR that IREE compiles."""

from dataclasses import replace
from functools import partial

from torchkiln.common.cpus import Level
from torchkiln.common.gpus import Gpu, TensorCoreGpu
from torchkiln.common.options import Options
from torchkiln.dialect import Attention, BlockMatmul, Matmul, Op
from torchkiln.ir.rewrite import Pass, Step
from torchkiln.lowering import cpu, gpu, maths, portable
from torchkiln.lowering.cpu.gemm import packing
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cuda import int4_gemm, persistent_gemm
from torchkiln.lowering.cuda.attention import TensorCoreAttention
from torchkiln.lowering.cuda.launch import CudaLaunch
from torchkiln.lowering.gpu.attention import SimtAttention
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.host import ops
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.lowering.kernels.selection import Matcher, Selector
from torchkiln.passes import BEFORE_CPU_KERNELS
from torchkiln.passes.decompose import depth_taps
from torchkiln.passes.decompose.windows import split_windows
from torchkiln.passes.fuse import attention
from torchkiln.passes.legalize import expand
from torchkiln.passes.legalize.scatters import protect_scatters

_FIRST: tuple[Pass, ...] = (protect_scatters(maps_may_move=True), ops.PASS)
PORTABLE = (*_FIRST, *portable.passes(maths.FOR_CPU))
_CUDA_MATCHERS: dict[type[Op], Matcher] = {
    Attention: TensorCoreAttention,
    BlockMatmul: int4_gemm.match,
    Matmul: persistent_gemm.match,
}


def for_cpu(level: Level, options: Options, table: KernelTable) -> tuple[Pass | Step, ...]:
    """Returns passes that use our CPU kernels where they apply, and linalg for the rest."""
    if options.portable:
        return PORTABLE
    machine = options.machine or level.machine
    choose = Selector(partial(CpuLaunch, machine), table, options.picker)
    # The levels of one file must round alike, and only this instruction gains by rounding.
    rounds = options.precision == "bf16" and not options.rounds_for
    in_bf16 = rounds and machine.bf16_product == "vdpbf16ps"
    decoding, tiled, *mapped = cpu.passes(choose, exact=options.exact, attends_in_bf16=in_bf16)
    # An op that has no kernel of its own may still expand into ops that have.
    kernels: tuple[Pass | Step, ...] = (
        decoding,
        expand.DECODE_ATTENTION,
        tiled,
        expand.PASS,
        tiled,
        expand.PRODUCTS,
        expand.EPILOGUES,
        *mapped,
        Step("note-fallbacks", "Record the heavy ops that are left to IREE", table.note_fallbacks),
    )
    if options.packs_at_start:
        record, defer = packing.steps_for(machine, table)
        kernels = (record, *kernels, defer)
    return (
        protect_scatters(maps_may_move=False),
        *([] if options.exact else [depth_taps.PASS]),
        split_windows(machine),
        *BEFORE_CPU_KERNELS,
        ops.PASS,
        *kernels,
        *portable.passes(maths.FOR_CPU),
    )


def for_gpu(hardware: Gpu, options: Options, table: KernelTable) -> tuple[Pass, ...]:
    if options.portable:
        return (*_FIRST, *portable.passes(maths.FOR_GPU))
    hardware = options.gpu or hardware
    if isinstance(hardware, TensorCoreGpu):
        hardware = replace(hardware, uses_tf32=options.precision == "tf32")
        choose = Selector(partial(CudaLaunch, hardware), table, options.picker)
        tiled, *mapped = gpu.passes("cuda", choose, _CUDA_MATCHERS)
    else:
        choose = Selector(partial(GpuLaunch, hardware), table, options.picker)
        tiled, *mapped = gpu.passes("gpu", choose, {Attention: SimtAttention})
    return (
        *_FIRST,
        attention.PASS,
        tiled,
        expand.PASS,
        tiled,
        *portable.passes(maths.FOR_GPU, mapped),
    )
