"""From IREE's output to a module that describes itself."""

import dataclasses
from collections.abc import Mapping
from importlib.metadata import version

import numpy as np

from torchkiln.common.options import Options
from torchkiln.common.version import VERSION
from torchkiln.frontend.importer import Imported
from torchkiln.ir.program import Summary
from torchkiln.runtime import weights
from torchkiln.runtime.archive import Archive, read_bytes
from torchkiln.runtime.engine import Engine
from torchkiln.runtime.metadata import Metadata, WeightsFile
from torchkiln.runtime.module import Module
from torchkiln.targets import Target
from torchkiln.targets.iree import Compiled


def versions() -> dict[str, str]:
    packages = {"torch": "torch", "torch-mlir": "torch-mlir", "iree": "iree-base-compiler"}
    return {"torchkiln": VERSION} | {name: version(package) for name, package in packages.items()}


def package(
    compiled: Compiled,
    target: Target,
    options: Options,
    imported: Imported,
    summary: Summary,
    parameters: Mapping[str, np.ndarray],
) -> Module:
    for signature in imported.signatures:
        signature.dispatches = compiled.dispatches[signature.name]
    metadata = Metadata(
        versions=versions(),
        target=target.name,
        hardware=dict(target.hardware),
        entry_points=imported.signatures,
        rewrites=summary.rewrites,
        kernels={name: dataclasses.asdict(kernel) for name, kernel in summary.dispatches.items()},
    )
    archive = Archive(read_bytes(compiled.path), metadata)
    metadata.state = [archive.store(name, array) for name, array in imported.state]
    content = None
    if options.weights is not None:
        content, checksum = weights.pack(parameters)
        metadata.weights = WeightsFile(options.weights, content.size, checksum)
    return Module(Engine(archive, content))
