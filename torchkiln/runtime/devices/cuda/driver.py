"""NVIDIA's driver library, for what we ask of it ourselves."""

import ctypes
import functools
import sys
from collections.abc import Iterable

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY = 75, 76  # The attributes for its major and minor number.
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


class Context:
    """A device's primary context, which IREE and PyTorch share. Any thread may enter it."""

    def __init__(self, number: int) -> None:
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        call("cuInit", 0)
        call("cuDeviceGet", ctypes.byref(device), min(number, 1 << 30))
        self._handle = make("cuDevicePrimaryCtxRetain", device)
        call("cuDeviceGetName", name, len(name), device)
        self.device_name, self.arch = name.value.decode(), "sm_"
        for attribute in _CAPABILITY:
            call("cuDeviceGetAttribute", ctypes.byref(digits := ctypes.c_int()), attribute, device)
            self.arch += str(digits.value)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        make("cuCtxPopCurrent_v2")


class Stream:
    """A stream of our own, in the current context. IREE's passes each task through two threads."""

    def __init__(self) -> None:
        self._handle = make("cuStreamCreate", _NON_BLOCKING)

    def run(self, commands: Iterable[Command]) -> None:
        """Returns when they have finished."""
        try:
            for function, arguments in commands:
                call(function, *arguments, self._handle)
        finally:
            call("cuStreamSynchronize", self._handle)

    def copy(self, kind: str, target: int, source: int, count: int) -> None:
        """Copies bytes on the stream. `kind` is HtoD, DtoH or DtoD."""
        if count:
            self.run([(f"cuMemcpy{kind}Async_v2", (Word(target), Word(source), Word(count)))])
