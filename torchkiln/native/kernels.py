"""Taking the kernels' machine code from the ELF file that IREE embeds in a module.

Only its table of exports needs relocating. That table is read here, so the code can be placed in a
library as it is.
"""

import struct
from typing import NamedTuple

import numpy as np

from torchkiln.native.data import Section
from torchkiln.native.llvm_text import Address
from torchkiln.targets.compat.edits import StaleWorkaround

PAGE = 4096  # Arm's code finds its constants by page.
_PT_LOAD, _SHT_RELA, _WRITABLE = 1, 4, 2
_LIBRARY_VERSION = 6
# In `iree_hal_executable_library_v0_t`: the exports' count, their functions and their names.
_COUNT, _FUNCTIONS, _NAMES = 24, 32, 64
_OTHER_POINTERS = 5  # Beside those two for each export.


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical_address: int
    size: int


def _loaded(elf: bytes) -> tuple[bytearray, int]:
    """Returns the file as it lies in memory, and where its writable part starts."""
    (first,), (step, count) = struct.unpack_from("<Q", elf, 32), struct.unpack_from("<HH", elf, 54)
    headers = (_Segment(*struct.unpack_from("<II4Q", elf, first + i * step)) for i in range(count))
    segments = [x for x in headers if x.kind == _PT_LOAD]
    memory = bytearray(max(x.address + x.size for x in segments))
    for x in segments:
        memory[x.address : x.address + x.size] = elf[x.offset : x.offset + x.size]
    return memory, min(x.address for x in segments if x.flags & _WRITABLE)


def _pointers(elf: bytes) -> dict[int, int]:
    """Returns what each relocated word points to."""
    (first,), (step, count) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 58)
    sections = (struct.unpack_from("<4xI16xQQ", elf, first + i * step) for i in range(count))
    tables = b"".join(
        elf[start : start + size] for kind, start, size in sections if kind == _SHT_RELA
    )
    return dict(struct.iter_unpack("<Q8xQ", tables))


def add_kernels(section: Section, elf: bytes) -> dict[str, Address]:
    """Adds the code and its constants, and returns each kernel's address."""
    (memory, writable), pointers = _loaded(elf), _pointers(elf)

    def number(address: int) -> int:
        return int.from_bytes(memory[address : address + 4], "little")

    found = [at for at, to in pointers.items() if to >= writable and number(to) == _LIBRARY_VERSION]
    if len(found) != 1 or len(pointers) != 2 * number(found[0] + _COUNT) + _OTHER_POINTERS:
        raise StaleWorkaround("its table of kernels")
    functions, names = pointers[found[0] + _FUNCTIONS], pointers[found[0] + _NAMES]
    start, kernels = section.add(np.frombuffer(memory, np.uint8, writable)), {}
    for i in range(number(found[0] + _COUNT)):
        name = memory[(at := pointers[names + 8 * i]) : memory.index(0, at)].decode()
        kernels[name] = Address(start.symbol, start.offset + pointers[functions + 8 * i])
    return kernels
