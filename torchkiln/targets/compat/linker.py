"""Linking weights into IREE's output, which has a marker in place of each.

So IREE is spared their bytes, and its output serves any weights of the same shapes.
"""

import math
import re
import struct
from collections.abc import Container, Iterator

import numpy as np

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.spilling import release
from torchkiln.runtime.format.archive import ELF_MAGIC
from torchkiln.runtime.memory.buffers import aligned_zeros, bytes_of
from torchkiln.targets.compat.edits import StaleWorkaround
from torchkiln.targets.compat.flatbuffers import field, pointed_to, read, tables_in

_MARKER = "kiln-7f3a9c1e5b8d4026-"
_MARKED = re.compile(_MARKER.encode() + rb"(\w+)\.")
_SEGMENT = re.compile(
    r"(vm\.rodata \w+ @\S+ <alignment = \d+)> (#util\.composite<(\d+)(xi8, \[.*?\n\]>)|[^\n]*)",
    re.S,
)
_WEIGHT = re.compile(r"dense_resource<(\w+)> : tensor<((?:\d+x)*)[a-z]+(\d+)>")
# Fields of IREE's FlatBuffers tables.
_RODATA_SEGMENTS, _DATA_OFFSET, _DATA_LENGTH = 9, 3, 4


def with_markers(vm_module: str) -> str:
    """Replaces each weight by a marker, in the text of a module in IREE's `vm` dialect."""

    def marker(weight: re.Match[str]) -> str:
        return f'"{_MARKER}{weight[1]}."'

    def shrinkage(weight: re.Match[str]) -> int:
        count = math.prod(map(int, weight[2].split("x")[:-1]))
        return count * int(weight[3]) // 8 - len(marker(weight).strip('"'))

    def segment(found: re.Match[str]) -> str:
        head, value, size, members = found.groups()
        if not (weights := list(_WEIGHT.finditer(value))):
            return found[0]
        if size:
            value = f"#util.composite<{int(size) - sum(map(shrinkage, weights))}{members}"
        # With a type it is stored after the FlatBuffer, where it can grow.
        return f'{head}, mime_type = "application/octet-stream"> {_WEIGHT.sub(marker, value)}'

    marked = _SEGMENT.sub(segment, vm_module)
    if "dense_resource<weight" in marked:
        raise StaleWorkaround("its constants")
    return marked


def link(
    code: bytes, weights: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, tuple[int, int]]]:
    """Returns the module with each weight in the place of its marker, and those places' offsets
    and sizes.

    The weights are taken out of `weights`.
    """
    start = _aligned(4 + read(code, 0, "I"))
    head, end = bytearray(code[:start]), start
    pieces: list[tuple[int, bytes | str]] = []
    for offset, offset_at, length_at in sorted(_segments(code)):
        content = code[start + offset :][: read(code, length_at, "Q")]
        first = end = _aligned(end)
        for position, piece in enumerate(_MARKED.split(content)):
            pieces.append((end, piece.decode() if position % 2 else piece))
            end += weights[piece.decode()].nbytes if position % 2 else len(piece)
        struct.pack_into("<Q", head, length_at, end - first)
        if offset_at:  # An offset of zero is left out, and stays zero.
            struct.pack_into("<Q", head, offset_at, first - start)
    image = aligned_zeros([end])
    last_places = {piece: place for place, piece in pieces if isinstance(piece, str)}
    places = {name: (place, weights[name].nbytes) for name, place in last_places.items()}
    for place, piece in [(0, bytes(head)), *pieces]:
        raw = bytes_of(weights[piece]) if isinstance(piece, str) else np.frombuffer(piece, np.uint8)
        image[place : place + raw.size] = raw
        if isinstance(piece, str) and place == last_places[piece]:
            del weights[piece]
            release()
    return image, places


def executables_in(image: np.ndarray, weights: Container[int]) -> list[bytes]:
    """Returns the ELF files in a linked module. `weights` has the offsets of its weights."""
    head = image[: _aligned(4 + read(image[:4].tobytes(), 0, "I"))].tobytes()
    places = ((len(head) + offset, read(head, at, "Q")) for offset, _, at in _segments(head))
    segments = (image[start : start + size] for start, size in places if start not in weights)
    return [x.tobytes() for x in segments if x[:4].tobytes() == ELF_MAGIC]


def _aligned(offset: int) -> int:
    return offset + -offset % CACHE_LINE


def _segments(code: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields the offset of each segment after the FlatBuffer, and where that and its length are
    kept.
    """
    for table in tables_in(code, pointed_to(code, 4), _RODATA_SEGMENTS):
        offset_at, length_at = (field(code, table, x) for x in (_DATA_OFFSET, _DATA_LENGTH))
        if length_at:
            yield offset_at and read(code, offset_at, "Q"), offset_at, length_at
