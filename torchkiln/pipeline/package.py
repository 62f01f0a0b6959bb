"""From IREE's code and the weights to a module that describes itself."""

import dataclasses
import os
from importlib.metadata import version

import numpy as np

from torchkiln.common.options import Options
from torchkiln.common.version import VERSION
from torchkiln.ir.program import Program
from torchkiln.lowering.host.globals import Detached
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.runtime.engine import Engine, Parameters
from torchkiln.runtime.format import weights as weights_file
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.metadata import Metadata, WeightsFile
from torchkiln.runtime.module import Module
from torchkiln.targets import Target
from torchkiln.targets.compat.linker import link
from torchkiln.targets.iree import Code


def versions() -> dict[str, str]:
    packages = {"torch": "torch", "torch-mlir": "torch-mlir", "iree": "iree-base-compiler"}
    return {"torchkiln": VERSION} | {name: version(package) for name, package in packages.items()}


def describe(program: Program, target: Target, kernels: KernelTable) -> Metadata:
    executables = kernels.executables.values()
    return Metadata(
        versions=versions(),
        target=target.name,
        hardware=dict(target.hardware),
        entry_points=program.interface.signatures,
        rewrites=program.rewrites,
        kernels={x.name: dataclasses.asdict(x.work) for x in executables if x.work},
    )


def package(
    program: Program,
    metadata: Metadata,
    code: Code,
    weights: Detached,
    options: Options,
    lent: Parameters | None = None,
) -> Module:
    """Links the weights in. It empties `weights` as it goes, so that memory holds one copy.

    `lent` has the weights of a lower CPU level, if the code takes those.
    """
    for signature in metadata.entry_points:
        signature.dispatches = code.dispatches.get(signature.name, 0)
    metadata.prepared = weights.prepared_bytes
    image, places = link(code.image, weights.embedded)
    archive = Archive(image, metadata)
    if code.host_program:
        metadata.weight_places = places
        metadata.host_program = archive.store("host", np.frombuffer(code.host_program, np.uint8))
    metadata.state = [archive.store(name, array) for name, array in program.interface.state]
    if options.weights is None or lent:
        return Module(Engine(archive, None, parameters=lent))
    content, checksum = weights_file.pack(weights.external)
    is_absolute = os.path.isabs(options.weights)
    name = os.path.basename(options.weights) if is_absolute else options.weights
    metadata.weights, engine = WeightsFile(name, content.size, checksum), Engine(archive, content)
    engine.weights_destination = options.weights if is_absolute else None
    return Module(engine)
