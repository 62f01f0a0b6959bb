"""Kernels for any GPU, for what IREE refuses, miscompiles or runs serially."""

from torchkiln.common.gpus import Gpu
from torchkiln.dialect import Map, Scatter
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.gpu import maps, scatter
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.kernels.launch import Library


def kernels(gpu: Gpu) -> Pass:
    library = Library(gpu, GpuLaunch)
    step = Pass(
        "gpu-map-kernels",
        "Generate GPU kernels for reductions, lookups and scatters",
        backwards=True,
    )
    step.rule(Map)(library.rule(maps.lower))
    step.rule(Scatter)(library.rule(scatter.lower))
    return step
