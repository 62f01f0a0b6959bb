"""A library named `libcuda.so`, the only name that IREE loads. Containers often lack one.

IREE asks it for each of the driver's functions, and so tells us where it keeps them.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator

from torchkiln.runtime.devices.cuda import driver

Slots = dict[str, ctypes.c_void_p]  # By name, IREE's pointer to a function. It can be changed.

_IREES_NAME, _LOOK_UP = "libcuda.so", "cuGetProcAddress"
_LookUp = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64
)


def _image() -> bytes:
    """Returns an ELF library that depends on the driver. Its one symbol points at its own value."""
    names = f"\0{_IREES_NAME}\0{driver.LIBRARY}\0{_LOOK_UP}\0".encode()
    header_bytes, segment_bytes, symbol_bytes = 64, 56, 24
    dynamic_at, dynamic_bytes = header_bytes + 3 * segment_bytes, 6 * 16
    symbols_at = dynamic_at + dynamic_bytes
    hashes_at, hashes = symbols_at + 2 * symbol_bytes, struct.pack("=5I", 1, 2, 1, 0, 0)
    names_at = hashes_at + len(hashes)
    needed, soname, hash, strtab, symtab = 1, 14, 4, 5, 6
    entries = [needed, names.index(driver.LIBRARY.encode()), soname, 1]
    entries += [hash, hashes_at, strtab, names_at, symtab, symbols_at, 0, 0]
    global_function, value_at = 0x12, symbols_at + symbol_bytes + 8
    symbol = names.index(_LOOK_UP.encode()), global_function, 0, 1, value_at, 0

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        read_write = 6
        return struct.pack("=IIQQQQQQ", kind, read_write, *[start] * 3, size, size, alignment)

    with open("/proc/self/exe", "rb") as python:
        identity, _, machine = struct.unpack("=16sHH", python.read(20))
    shared_object, load, dynamic, no_executable_stack = 3, 1, 2, 0x6474E551
    return b"".join(
        [
            struct.pack("=16sHHIQQQI", identity, shared_object, machine, 1, 0, header_bytes, 0, 0),
            struct.pack("=6H", header_bytes, segment_bytes, 3, 0, 0, 0),
            segment(load, 0, names_at + len(names), 1 << 16),
            segment(dynamic, dynamic_at, dynamic_bytes, 8),
            segment(no_executable_stack, 0, 0, 16),
            struct.pack("=12Q", *entries),
            bytes(symbol_bytes),
            struct.pack("=IBBHQQ", *symbol),
            hashes,
            names,
        ]
    )


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type,return-value]


class _Alias:
    def __init__(self) -> None:
        self.slots: Slots = {}
        self.real = _LookUp((_LOOK_UP, driver.library()))
        self.noting = _LookUp(self._note)
        file = os.memfd_create(_IREES_NAME)  # Left open, so that its path names nothing else later.
        os.write(file, _image())
        self._value = ctypes.c_uint64.in_dll(ctypes.CDLL(f"/proc/self/fd/{file}"), _LOOK_UP)
        self._start = ctypes.addressof(self._value) - self._value.value

    def answer_with(self, function: object) -> None:
        self._value.value = address_of(function) - self._start

    def _note(self, name: bytes, address: int, version: int, flags: int) -> int:
        status: int = self.real(name, address, version, flags)
        slot = self.slots[name.decode()] = ctypes.c_void_p.from_address(address)
        if name.decode() == _LOOK_UP:
            slot.value = address_of(self.noting)
        return status


_alias = functools.cache(_Alias)


@contextlib.contextmanager
def noting_slots() -> Iterator[Slots]:
    """Collects where the IREE driver that is made meanwhile keeps each CUDA function.

    There are none if the process had loaded a `libcuda.so` before.
    """
    if sys.platform != "linux":
        yield {}
        return
    alias = _alias()
    try:
        alias.slots = {}
        alias.answer_with(alias.noting)
        yield alias.slots
    finally:
        alias.answer_with(alias.real)
