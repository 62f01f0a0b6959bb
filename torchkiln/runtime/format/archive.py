"""The file: IREE's module, then our arrays, our metadata and a footer with a checksum."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from torchkiln.common.dtypes import BY_NAME, dtype_of
from torchkiln.common.errors import KilnError
from torchkiln.common.files import PathLike, has_content
from torchkiln.runtime.format.metadata import Metadata, Stored, WeightsFile
from torchkiln.runtime.memory import pages
from torchkiln.runtime.memory.buffers import aligned_zeros, bytes_of
from torchkiln.runtime.memory.caching_allocator import as_compiled

FORMAT_VERSION = 4
MOST_METADATA_BYTES = 64 << 20
MOST_NESTING = 128

_MAGIC = b"TORCHKLN"
_LENGTHS = struct.Struct("<QQQI")  # Module, data, metadata; then the format version.
_UNSIGNED_BYTES = hashlib.sha256().digest_size + len(_MAGIC)
_FOOTER_BYTES = _LENGTHS.size + _UNSIGNED_BYTES
_CHUNK_BYTES = 2 << 20  # One is hashed while the next is read.
ELF_MAGIC = b"\x7fELF"
_IREE_STARTS = (b"PK\x03\x04", b"IREE")


@dataclass
class Archive:
    image: np.ndarray  # IREE's own bytes, or a shared library.
    metadata: Metadata
    data: bytearray = field(default_factory=bytearray)
    version: int = FORMAT_VERSION  # That it was read in. It is always written in the latest.

    def store(self, name: str, array: np.ndarray) -> Stored:
        raw = bytes_of(array)
        offset = len(self.data) if raw.any() else None
        self.data += raw.data if offset is not None else b""
        return Stored(name, list(array.shape), dtype_of(array).name, offset)

    def fetch(self, stored: Stored) -> np.ndarray:
        """Returns a new copy of a stored array."""
        array = aligned_zeros(stored.shape, BY_NAME[stored.dtype].numpy)
        if stored.offset is not None:
            bytes_of(array)[:] = np.frombuffer(self.data, np.uint8, array.nbytes, stored.offset)
        return array

    def store_tokenizer(self, text: str | None) -> None:
        if text:
            encoded = np.frombuffer(text.encode(), np.uint8)
            self.metadata.tokenizer = self.store("tokenizer.json", encoded)

    def tokenizer_reader(self) -> Callable[[], bytes] | None:
        stored = self.metadata.tokenizer
        return None if stored is None else lambda: self.fetch(stored).tobytes()

    def chunks(self) -> Iterator[bytes | bytearray | memoryview]:
        text = json.dumps(dataclasses.asdict(self.metadata), separators=(",", ":")).encode()
        lengths = _LENGTHS.pack(self.image.size, len(self.data), len(text), FORMAT_VERSION)
        digest = hashlib.sha256()
        image = [self.image.data] if self.metadata.library else as_compiled(self.image)
        for chunk in (*image, self.data, text, lengths):
            digest.update(chunk)
            yield chunk
        yield digest.digest() + _MAGIC


def read_file(path: PathLike) -> Archive:
    """Reads a module into a private copy, so that changing the file later does no harm."""
    file, digest = Path(path), hashlib.sha256()
    try:
        if file.exists() and not file.is_file():
            raise KilnError(f"{path} is not a file.")
        with file.open("rb", buffering=0) as stream, ThreadPoolExecutor(1) as hashing:
            content, end = pages.for_weights(os.fstat(stream.fileno()).st_size), 0
            signed = content[: max(content.size - _UNSIGNED_BYTES, 0)]
            while count := stream.readinto(content[end : end + _CHUNK_BYTES].data):
                hashing.submit(digest.update, signed[end : (end := end + count)].data)
    except MemoryError:
        raise KilnError(f"there is not enough memory to load {path}.") from None
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror}.") from None
    return _parse(content[:end], digest.digest(), str(path))


def _footer_of(file: BinaryIO) -> bytes:
    file.seek(-_FOOTER_BYTES, os.SEEK_END)
    return footer if (footer := file.read()).endswith(_MAGIC) else b""


def is_module(path: PathLike) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(_footer_of(file))
    return False


def weights_named_by(path: PathLike) -> WeightsFile | None:
    """Returns the weights file that a module names, or None. It reads only the metadata."""
    if not has_content(path):
        return None
    try:
        with open(path, "rb") as file:
            image_bytes, data_bytes, text_bytes, _ = _LENGTHS.unpack_from(_footer_of(file))
            file.seek(image_bytes + data_bytes)
            return WeightsFile(
                **json.loads(file.read(min(text_bytes, MOST_METADATA_BYTES)))["weights"]
            )
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        RecursionError,
        struct.error,
    ):
        return None


def from_bytes(content: bytes, name: str) -> Archive:
    own = pages.for_weights(len(content))
    own[:] = np.frombuffer(content, np.uint8)
    return _parse(own, hashlib.sha256(own[:-_UNSIGNED_BYTES].data).digest(), name)


def _parse(content: np.ndarray, checksum: bytes, name: str) -> Archive:
    def damaged(reason: str) -> KilnError:
        return KilnError(f"{name} is damaged: {reason}. Copy it again, or compile it again.")

    footer = content[-_FOOTER_BYTES:].tobytes()
    if len(footer) < _FOOTER_BYTES or not footer.endswith(_MAGIC):
        if any(
            start in content[:16].tobytes() for start in _IREE_STARTS
        ) and not name.lower().endswith(".pt2"):
            raise KilnError(
                f"{name} was not written by torchkiln, or it is cut short. "
                "Compile the model with `kiln compile`."
            )
        if content[:4].tobytes() == ELF_MAGIC:
            raise KilnError(
                f"{name} is a library that torchkiln did not write, or that was stripped or cut "
                "short. Make it again with `kiln compile`."
            )
        raise KilnError(f"{name} is not a torchkiln module. Make one with `kiln compile`.")
    image_bytes, data_bytes, text_bytes, version = _LENGTHS.unpack_from(footer)
    if checksum != footer[_LENGTHS.size : -len(_MAGIC)]:
        raise damaged("its checksum does not match")
    if not 1 <= version <= FORMAT_VERSION:
        raise KilnError(
            f"{name} has format version {version}, and this torchkiln reads up to "
            f"{FORMAT_VERSION}. Upgrade torchkiln."
        )
    if image_bytes + data_bytes + text_bytes + _FOOTER_BYTES != content.size:
        raise damaged("its sections do not add up")
    if text_bytes > MOST_METADATA_BYTES:
        raise KilnError(f"{name} has more than {MOST_METADATA_BYTES >> 20} MiB of metadata.")
    text = content[image_bytes + data_bytes : content.size - _FOOTER_BYTES].tobytes()
    if _nesting(text) > MOST_NESTING:
        raise KilnError(f"{name} has metadata nested more than {MOST_NESTING} deep.")
    try:
        metadata = Metadata.from_json(json.loads(text))
        arrays = metadata.arrays
        sizes = (math.prod(x.shape) * BY_NAME[x.dtype].bytes for x in arrays)
        fits = all(
            x.offset is None or 0 <= x.offset <= data_bytes - size for x, size in zip(arrays, sizes)
        )
        fits &= metadata.entry_points[0].name == "main"
    except (ValueError, TypeError, LookupError, AttributeError):
        fits = False
    if not fits:
        raise damaged("its metadata is malformed")
    data = bytearray(content[image_bytes : image_bytes + data_bytes])
    return Archive(content[:image_bytes], metadata, data, version)


def _nesting(text: bytes) -> int:
    codes = np.frombuffer(re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"", text), np.uint8)
    steps = np.isin(codes, list(b"[{")).astype(np.int8) - np.isin(codes, list(b"]}"))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))
