"""Compiling with the schedule of another machine, to run on this one."""

from dataclasses import replace

import pytest
import torch
from torch.export import Dim

from support.helpers import Function, assert_matches
from torchkiln.common.cpus import LEVELS, host_features
from torchkiln.common.options import Options
from torchkiln.driver.compile import compile_sources
from torchkiln.frontend.sources.source import Source
from torchkiln.runtime.engine import Engine
from torchkiln.runtime.module import Module


def machine_of(name):
    """A level's 8-bit instructions are the one part of its schedule that does not run anywhere."""
    level = LEVELS[name]
    runs_here = host_features() >= set(level.features)
    return level.machine if runs_here else replace(level.machine, dot_product=None)


MACHINES = {
    "avx2": {"machine": machine_of("x86-64-v3")},
    "avx512": {"machine": machine_of("x86-64-v4")},
    "neon": {"machine": machine_of("armv8-a")},
    "portable": {"portable": True},
}
each_machine = pytest.mark.parametrize("machine", list(MACHINES))
MACHINES["host"] = {}


def source_of(model, args, dynamic):
    """`dynamic` pairs inputs with their dynamic axes."""
    shapes = torch.export.ShapesCollection()
    for tensor, axes in dynamic:
        shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
    return Source(model, args, None, shapes.dynamic_shapes(model, args) if dynamic else None)


def on_device(module, device):
    engine = module._engine
    return Module(Engine(engine.archive, engine.weights, device=device)) if device else module


def check_on(
    machine,
    model,
    *args,
    dynamic=None,
    other=None,
    tolerance=None,
    compare=None,
    device=None,
    **options,
):
    """`dynamic` lists each input's dynamic axes, and `other` is inputs of other sizes."""
    model = model.eval() if isinstance(model, torch.nn.Module) else Function(model)
    source = source_of(model, args, list(zip(args, dynamic or ())))
    chosen = Options(verify=False, samples=False, **MACHINES[machine], **options)
    module = on_device(compile_sources({"main": source}, chosen), device)
    for inputs in filter(None, (args, other)):
        if compare:
            compare(module(*inputs), model(*inputs))
        else:
            assert_matches(module, model, *inputs, tolerance=tolerance)
    return module


def kernels_of(module):
    return [kernel["op"] for kernel in module._engine.archive.metadata.kernels.values()]
