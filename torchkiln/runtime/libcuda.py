"""NVIDIA's driver library: loading it for IREE, and making a device's context current."""

import ctypes
import functools
import os
import struct
import sys

_IREES_NAME, _DRIVERS_NAME = "libcuda.so", "libcuda.so.1"


def _alias_library() -> bytes:
    """An empty ELF library, named `libcuda.so`, that depends on `libcuda.so.1`."""
    names = f"\0{_IREES_NAME}\0{_DRIVERS_NAME}\0".encode()
    header_bytes, segment_bytes = 64, 56
    dynamic_at, dynamic_bytes = header_bytes + 3 * segment_bytes, 5 * 16
    symbols_at = dynamic_at + dynamic_bytes
    null_symbol = bytes(24)
    names_at = symbols_at + len(null_symbol)
    needed, soname, strtab, symtab = 1, 14, 5, 6
    entries = (needed, len(_IREES_NAME) + 2, soname, 1, strtab, names_at, symtab, symbols_at, 0, 0)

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
            struct.pack("=10Q", *entries),
            null_symbol,
            names,
        ]
    )


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else _IREES_NAME)
    except OSError:
        pass
    # Containers often have only the versioned name. A library that is already loaded under the
    # name that IREE asks for is the one way to tell IREE where the driver is.
    try:
        ctypes.CDLL(_DRIVERS_NAME)
    except OSError:
        raise RuntimeError("NVIDIA's driver is not installed") from None
    file = os.memfd_create(_IREES_NAME)  # Left open, so that its path names nothing else later.
    os.write(file, _alias_library())
    return ctypes.CDLL(f"/proc/self/fd/{file}")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"{function} gave {(name.value or b'an unknown error').decode()}")


class Context:
    """A device's primary context, which IREE and PyTorch share. Any thread may enter it."""

    def __init__(self, number: int) -> None:
        device, self._handle = ctypes.c_int(), ctypes.c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.byref(device), min(number, 1 << 30))
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), device)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        self.device_name = name.value.decode()

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
