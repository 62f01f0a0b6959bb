"""From a CPU module's archive to that of its library, which is verified against the module."""

import copy
from dataclasses import replace

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.files import PathLike
from torchkiln.native.library import build_library
from torchkiln.native.verification import verify_library
from torchkiln.runtime.engine import Engine
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.metadata import Stored
from torchkiln.runtime.native.abi import names_of, prefix_for
from torchkiln.targets.compat.edits import CHECKED_VERSION, require_checked_version


def library_of(engine: Engine, archive: Archive, path: PathLike) -> Archive:
    """`archive` is the engine's, with the path that its weights file is to have."""
    if not archive.metadata.host_program or archive.metadata.versions["iree"] != CHECKED_VERSION:
        raise KilnError(
            "an earlier release wrote this module, so it cannot become a library. Compile the "
            f"model again, with -o {path}."
        )
    require_checked_version()
    library = _without_code(archive)
    library.metadata.library = prefix_for(path)
    library.image = build_library(archive, engine.weights, names_of(library.metadata))
    verify_library(engine, library)
    return library


def _without_code(archive: Archive) -> Archive:
    """Keeps what Python needs in order to call the library."""
    bare = Archive(np.zeros(0, np.uint8), copy.deepcopy(replace(archive.metadata, samples=[])))
    metadata = bare.metadata

    def moved(stored: Stored) -> Stored:
        return bare.store(stored.name, archive.fetch(stored))

    metadata.state = list(map(moved, metadata.state))
    metadata.tokenizer = metadata.tokenizer and moved(metadata.tokenizer)
    for level in metadata.levels:
        level.kernels, level.weight_places, level.host_program = {}, {}, None
    for higher in metadata.higher_levels:
        higher.image = None
    return bare
