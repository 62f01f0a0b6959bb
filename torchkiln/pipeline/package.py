"""From IREE's code and the weights to a module that describes itself."""

import dataclasses
import os
from collections import Counter
from importlib.metadata import version

from torchkiln.common.options import Options
from torchkiln.common.version import VERSION
from torchkiln.ir.program import Program
from torchkiln.lowering.host.globals import Detached
from torchkiln.runtime.engine import Engine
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


def package(
    program: Program, code: Code, weights: Detached, target: Target, options: Options
) -> Module:
    """It empties `weights` as it goes, so that memory holds little more than one copy."""
    for signature in program.signatures:
        signature.dispatches = code.dispatches.get(signature.name, 0)
    metadata = Metadata(
        versions=versions(),
        target=target.name,
        hardware=dict(target.hardware),
        entry_points=program.signatures,
        rewrites=program.rewrites,
        kernels={x.name: dataclasses.asdict(x.work) for x in program.kernels.values() if x.work},
        prepared=program.prepared_bytes,
    )
    if options.quantize:
        metadata.quantization = {
            "scheme": options.quantize,
            "bytes_before": program.quantized.bytes_before,
            "bytes_after": program.quantized.bytes_after,
            "layers": dict(Counter(program.quantized.schemes.values())),
        }
    archive = Archive(link(code.image, weights.embedded), metadata)
    metadata.state = [archive.store(name, array) for name, array in program.state]
    if options.weights is None:
        return Module(Engine(archive, None))
    content, checksum = weights_file.pack(weights.external)
    is_absolute = os.path.isabs(options.weights)
    name = os.path.basename(options.weights) if is_absolute else options.weights
    metadata.weights, engine = WeightsFile(name, content.size, checksum), Engine(archive, content)
    engine.weights_destination = options.weights if is_absolute else None
    return Module(engine)
