"""Compiling with the schedule of another machine, to run on this one."""

import pytest
import torch
from helpers import Function, assert_matches
from torch.export import Dim

from torchkiln.common.cpus import LEVELS
from torchkiln.common.options import Options
from torchkiln.frontend.export import Source
from torchkiln.pipeline.compiling import compile_sources

SCHEDULES = {
    "avx2": {"machine": LEVELS["x86-64-v3"].machine},
    "avx512": {"machine": LEVELS["x86-64-v4"].machine},
    "neon": {"machine": LEVELS["armv8-a"].machine},
    "portable": {"portable": True},
}
each_schedule = pytest.mark.parametrize("schedule", list(SCHEDULES))
SCHEDULES["host"] = {}


def source_of(model, args, dynamic):
    """`dynamic` pairs inputs with their dynamic axes."""
    shapes = torch.export.ShapesCollection()
    for tensor, axes in dynamic:
        shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
    return Source(model, args, None, shapes.dynamic_shapes(model, args) if dynamic else None)


def check_on(
    schedule, model, *args, dynamic=None, other=None, tolerance=None, compare=None, **options
):
    """`dynamic` lists each input's dynamic axes, and `other` is inputs of other sizes."""
    model = model.eval() if isinstance(model, torch.nn.Module) else Function(model)
    source = source_of(model, args, list(zip(args, dynamic or ())))
    chosen = Options(verify=False, samples=False, **SCHEDULES[schedule], **options)
    module = compile_sources({"main": source}, chosen)
    for inputs in filter(None, (args, other)):
        if compare:
            compare(module(*inputs), model(*inputs))
        else:
            assert_matches(module, model, *inputs, tolerance=tolerance)
    return module


def kernels_of(module):
    return [kernel["op"] for kernel in module._engine.archive.metadata.kernels.values()]
