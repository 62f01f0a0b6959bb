"""Kernels for any GPU, for what IREE refuses, miscompiles or runs serially."""

from functools import partial

from torchkiln.common.gpus import Gpu
from torchkiln.dialect import Map, Scatter
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.gpu import maps, scatter
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.kernels.dispatching import cheapest


def kernels(gpu: Gpu) -> Pass:
    choose = partial(cheapest, partial(GpuLaunch, gpu))
    step = Pass(
        "gpu-map-kernels",
        "Generate GPU kernels for reductions, lookups and scatters",
        backwards=True,
    )
    step.rewrite(Map)(choose(maps.plan))
    step.rewrite(Scatter)(choose(scatter.plan))
    return step
