"""Writing a module and its weights file, without replacing anything that is still needed."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.files import (
    PathLike,
    check_writable,
    has_content,
    refusal_to_replace,
    replacing,
    start_of,
)
from torchkiln.runtime.format import weights as weights_file
from torchkiln.runtime.format.archive import Archive, is_module, weights_named_by
from torchkiln.runtime.native.abi import is_library_path, names_of, stem_of
from torchkiln.runtime.native.header import FIRST_LINE, header_for


def check_target(path: PathLike, target: str) -> None:
    if is_library_path(path) and target != "cpu":
        raise KilnError(
            f"a library runs on the CPU, and cannot have the target {target}. Compile the model "
            "with --target cpu, or name a .vmfb file."
        )


def check_destination(
    path: PathLike, weights: PathLike | None, checksum: str | None = None
) -> None:
    """Refuses to replace anything but an earlier module, and the weights that only it uses.

    `checksum` is that of the new weights. A file that already holds them loses nothing.
    """
    check_writable(path)
    if Path(path).suffix.lower() in (".dll", ".dylib"):
        raise KilnError(
            f"cannot write {path}: libraries are for Linux. Name a .so or a .vmfb file."
        )
    if is_library_path(path):
        _check_header(header_beside(path), weights)
    is_named_so = Path(os.path.realpath(path)).suffix.lower() == ".vmfb"
    if has_content(path) and not (is_named_so or is_module(path)):
        raise refusal_to_replace(path, "a compiled module")
    if weights is None:
        return
    check_writable(weights)
    if os.path.realpath(weights) == os.path.realpath(path):
        raise KilnError(f"{path} cannot be both the module and its weights file.")
    if not has_content(weights):
        return
    held = weights_file.checksum_in(Path(weights))
    if held is None:
        raise refusal_to_replace(weights, "a weights file that torchkiln wrote")
    if held != checksum and _users_of(weights, held, path) != {os.path.realpath(path)}:
        raise KilnError(
            f"cannot write {weights}: it holds the weights of another module, which would no "
            "longer load. Name another weights file, or delete this one first."
        )


def header_beside(library: PathLike) -> Path:
    return Path(library).with_name(f"{stem_of(library)}.h")


def _check_header(path: Path, weights: PathLike | None) -> None:
    check_writable(path)
    if weights is not None and os.path.realpath(weights) == os.path.realpath(path):
        raise KilnError(f"{path} cannot be both the header and the weights file.")
    if has_content(path) and start_of(path, len(FIRST_LINE)) != FIRST_LINE.encode():
        raise refusal_to_replace(path, "a header that torchkiln wrote")


def _users_of(weights: PathLike, checksum: str, path: PathLike) -> set[str]:
    """Returns the modules that load `weights`, among `path` and those beside either of the two."""
    nearby = [
        x
        for file in (path, weights)
        for x in Path(file).parent.glob("*.*")
        if x.suffix.lower() == ".vmfb" or is_library_path(x)
    ]
    return {
        os.path.realpath(module)
        for module in (path, *nearby)
        if (named := weights_named_by(module))
        and named.sha256 == checksum
        and os.path.realpath(weights_file.locate(module, named)) == os.path.realpath(weights)
    }


def destined(
    archive: Archive, path: PathLike, destination: str | None
) -> tuple[Archive, Path | None]:
    """Returns the archive as it is to be written, and where its weights file goes.

    That is its `destination`, or else where the module names it.
    """
    named, folder = archive.metadata.weights, Path(path).parent
    if named is None:
        check_destination(path, None)
        return archive, None
    kept = Path(named.path).name if os.path.isabs(named.path) else named.path
    place = Path(destination) if destination else folder / kept
    check_destination(path, place, named.sha256)
    named = replace(named, path=relative_path(place, folder) if destination else kept)
    return replace(archive, metadata=replace(archive.metadata, weights=named)), place


def write(archive: Archive, path: PathLike, weights: np.ndarray | None, place: Path | None) -> None:
    """Writes a module, its header if it is a library, and its weights file."""
    metadata = archive.metadata
    with contextlib.ExitStack() as files:
        with files.enter_context(replacing(path)).open("wb") as file:
            file.writelines(archive.chunks())
        if metadata.library:
            header = header_for(metadata, names_of(metadata))
            files.enter_context(replacing(header_beside(path))).write_text(header, "utf-8")
        if place is not None and weights is not None:
            files.enter_context(replacing(place)).write_bytes(weights.data)


def relative_path(file: PathLike, folder: PathLike) -> str:
    """Returns a path between the real folders: `..` does not lead back out of a symbolic link."""
    real = Path(os.path.realpath(Path(file).parent), Path(file).name)
    try:
        return Path(os.path.relpath(real, os.path.realpath(folder))).as_posix()
    except ValueError:  # Another drive, on Windows.
        raise KilnError(
            f"the weights file {file} must be on the same drive as the module."
        ) from None
