"""Weights kept outside the module, as a safetensors file of packed byte strings."""

import hashlib
import json
import os
import struct
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.errors import KilnError
from torchkiln.common.files import PathLike
from torchkiln.common.spilling import release
from torchkiln.runtime.format.metadata import WeightsFile
from torchkiln.runtime.memory import pages
from torchkiln.runtime.memory.buffers import aligned_zeros, bytes_of

_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 64 << 20
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error)


def pack(arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, str]:
    """Returns the file's content, with each entry on a cache line, and its checksum.

    Empties `arrays`.
    """
    header: dict[str, object] = {}
    end = 0
    for name, array in arrays.items():
        start, end = end, end + array.nbytes + -array.nbytes % CACHE_LINE
        header[name] = {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}

    def spelled(checksum: str) -> np.ndarray:
        text = json.dumps({"__metadata__": {"sha256": checksum}, **header}).encode()
        text += b" " * (-(len(text) + _LENGTH.size) % CACHE_LINE)
        return np.frombuffer(_LENGTH.pack(len(text)) + text, np.uint8)

    head = spelled(hashlib.sha256().hexdigest())
    content = aligned_zeros([head.size + end])
    content[: head.size] = head
    for name, entry in entries(content).items():
        raw = bytes_of(arrays.pop(name))
        entry[: raw.size] = raw
        release()
    checksum = _checksum(header, content[head.size :])
    content[: head.size] = spelled(checksum)
    return content, checksum


def _checksum(header: Mapping[str, object], data: np.ndarray) -> str:
    digest = hashlib.sha256(data.data)
    digest.update(json.dumps(header).encode())
    return digest.hexdigest()


def _split(content: np.ndarray) -> tuple[dict, str, np.ndarray]:
    (length,) = _LENGTH.unpack(content[: _LENGTH.size].tobytes())
    text = content[_LENGTH.size : _LENGTH.size + min(length, _MOST_HEADER_BYTES)].tobytes()
    header = json.loads(text)
    return header, header.pop("__metadata__")["sha256"], content[_LENGTH.size + length :]


def entries(content: np.ndarray) -> dict[str, np.ndarray]:
    header, _, data = _split(content)
    return {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}


def checksum_in(path: Path) -> str | None:
    """Returns the checksum that a weights file of ours states, or None for any other file."""
    try:
        header, claimed, _ = _split(np.memmap(path, np.uint8, "r"))
        return claimed if all(entry["dtype"] == "U8" for entry in header.values()) else None
    except (OSError, *_MALFORMED):
        return None


def locate(module: PathLike, named: WeightsFile) -> Path:
    """Finds a module's weights file: beside a symbolic link, or else beside its target."""
    # Earlier releases could record an absolute path, which a moved folder no longer has.
    names = [named.path, *[Path(named.path).name] * os.path.isabs(named.path)]
    places = [Path(x).parent / name for name in names for x in (module, os.path.realpath(module))]
    return next(filter(os.path.exists, places), places[0])


class MappedFile(np.memmap):
    """A mapped file. It keeps its descriptor, since the path may later name another file."""

    descriptor: int
    _stamp: tuple[int, int]

    @classmethod
    def open(cls, path: Path) -> np.ndarray:
        with path.open("rb") as file:
            content = cls(file, np.uint8, "c")
            content.descriptor = os.dup(file.fileno())
        content._stamp = content._current_stamp()
        weakref.finalize(content, os.close, content.descriptor)
        return content

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise KilnError(
                f"the weights file {self.filename} was written to after it was loaded. Load the "
                "module again."
            )


def _copy_of(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        content = pages.for_weights(os.fstat(file.fileno()).st_size)
        return content[: file.readinto(content.data)]


def open_file(path: Path, expected: WeightsFile, *, checksum: bool, maps: bool) -> np.ndarray:
    """Maps the file, or reads it. Without `checksum`, only its size and header are compared."""
    try:
        read = MappedFile.open if maps else _copy_of
        content = read(path) if path.stat().st_size else np.zeros(0, np.uint8)
    except OSError as error:
        raise KilnError(
            f"cannot read the weights file {path}: {error.strerror}. "
            "Keep it beside the module, or say where it is with weights=."
        ) from None
    try:
        header, claimed, data = _split(content)
    except _MALFORMED:
        claimed = None
    if claimed != expected.sha256:
        raise KilnError(f"{path} is not the weights file that was written with this module.")
    if content.size != expected.size or (checksum and _checksum(header, data) != claimed):
        raise KilnError(f"the weights file {path} is damaged. Copy it again.")
    return content
