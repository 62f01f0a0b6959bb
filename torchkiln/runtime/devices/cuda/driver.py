"""NVIDIA's driver library, for what we ask of it ourselves."""

import ctypes
import functools
import sys
from collections.abc import Iterable
from typing import NamedTuple

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MAJOR, _MINOR, _MULTIPROCESSORS = 75, 76, 16  # Attributes of a device.
_MEMORY_TYPE, _IS_MANAGED, _DEVICE_MEMORY = 2, 8, 2  # Attributes of a pointer, and a type.
_NON_BLOCKING = 1

Word = ctypes.c_void_p  # An address, a handle or a size.
Command = tuple[str, tuple[object, ...]]  # A function, and its arguments before the stream.


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError:
        raise RuntimeError("NVIDIA's driver is not installed") from None


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"{function} gave {(name.value or b'an unknown error').decode()}")


def make(function: str, *arguments: object) -> Word:
    """Calls a function, and returns the handle that it stores through its first argument."""
    call(function, ctypes.byref(handle := Word()), *arguments)
    return handle


def wait_for_all_streams() -> None:
    """Waits for every stream of the current context."""
    call("cuCtxSynchronize")


def is_device_memory(address: int) -> bool:
    """Returns whether the host can neither read nor write an address."""

    def attribute(number: int) -> int:
        found = ctypes.c_uint64()
        library().cuPointerGetAttribute(ctypes.byref(found), number, Word(address))
        return found.value

    return attribute(_MEMORY_TYPE) == _DEVICE_MEMORY and not attribute(_IS_MANAGED)


class Card(NamedTuple):
    handle: int
    name: str
    arch: str
    multiprocessors: int
    driver_version: int  # 12080 for CUDA 12.8.


def card(number: int) -> Card:
    def integer(function: str, *arguments: int) -> int:
        call(function, ctypes.byref(found := ctypes.c_int()), *arguments)
        return found.value

    call("cuInit", 0)
    handle, name = integer("cuDeviceGet", min(number, 1 << 30)), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), handle)
    major, minor, count = (
        integer("cuDeviceGetAttribute", x, handle) for x in (_MAJOR, _MINOR, _MULTIPROCESSORS)
    )
    return Card(
        handle, name.value.decode(), f"sm_{major}{minor}", count, integer("cuDriverGetVersion")
    )


class Context:
    """A device's primary context, which IREE and PyTorch share. Any thread may enter it."""

    def __init__(self, number: int) -> None:
        self.card = card(number)
        self._handle = make("cuDevicePrimaryCtxRetain", self.card.handle)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        make("cuCtxPopCurrent_v2")


class Stream:
    """A stream of our own in the current context, or a caller's, which we do not wait for.

    IREE's own passes each task through two threads.
    """

    def __init__(self, callers: int | None = None) -> None:
        self.callers = callers
        self._handle = make("cuStreamCreate", _NON_BLOCKING) if callers is None else Word(callers)

    def run(self, commands: Iterable[Command], *, waits: bool = False) -> None:
        try:
            for function, arguments in commands:
                call(function, *arguments, self._handle)
        finally:
            if waits or self.callers is None:
                call("cuStreamSynchronize", self._handle)

    def copy(self, kind: str, target: int, source: int, count: int) -> None:
        """Copies bytes on the stream. `kind` is HtoD, DtoH or DtoD."""
        if count:
            command = f"cuMemcpy{kind}Async_v2", (Word(target), Word(source), Word(count))
            self.run([command], waits=kind != "DtoD")
