"""A library that is loaded into this process, and its handles."""

import _ctypes
import ctypes
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import dtype_of
from torchkiln.common.errors import KilnError, UnavailableError
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.memory.buffers import address_of
from torchkiln.runtime.native.abi import DTYPE_CODES, MOST_RANK, TENSOR, names_of

_ZEROS = (0,) * MOST_RANK
_Poll = ctypes.CFUNCTYPE(ctypes.c_int)


class Library:
    """A private copy of a library, so that replacing its file does no harm.

    The archive's image becomes a view of that copy, so that memory holds only one.
    """

    def __init__(self, archive: Archive) -> None:
        self.names = names_of(archive.metadata)
        descriptor = os.memfd_create("kiln")
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(archive.image.data)
            archive.image = np.frombuffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ), np.uint8)
            # The loader knows a library by its path, so the number must not be used again yet.
            self._library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            os.close(descriptor)
            raise UnavailableError(f"cannot load the library: {error}.") from None
        weakref.finalize(self, _unload, self._library._handle, descriptor).atexit = False

    def function(self, symbol: str) -> Any:
        """Its arguments must be ctypes' own objects, since converting them would take longer."""
        found = self._library[symbol]
        found.restype = ctypes.c_char_p
        return found

    def for_python(self, name: str) -> Any:
        return self.function(self.names.for_python(name))


def _unload(library: int, descriptor: int) -> None:
    _ctypes.dlclose(library)
    os.close(descriptor)


def packed(array: np.ndarray) -> bytes:
    """Returns a contiguous array's `kiln_tensor`."""
    code, shape = DTYPE_CODES[dtype_of(array).name], array.shape
    return TENSOR.pack(address_of(array), code, len(shape), *shape, *_ZEROS[len(shape) :])


def array_at(address: int, shape: Sequence[int], dtype: np.dtype, owner: object) -> np.ndarray:
    """Returns an array over a library's memory. It keeps `owner` alive."""
    return np.asarray(_Memory(address, shape, dtype.itemsize, owner)).view(dtype)


class _Memory:
    def __init__(self, address: int, shape: Sequence[int], item_bytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": f"<u{item_bytes}",
        }


def _polls(interrupts: list[BaseException]) -> Iterator[bool]:
    """Collects what signal handlers raise. See `call/signals.py` for why it is a generator."""
    while True:
        try:
            while True:
                yield bool(interrupts)
        except GeneratorExit:
            return
        except BaseException as error:
            interrupts.append(error)


class Handle:
    """It serves one caller at a time. It is closed when nothing refers to it."""

    def __init__(
        self,
        library: Library,
        threads: int,
        level: int | None,
        weights: np.ndarray | None,
        *,
        has_state: bool = False,
    ) -> None:
        """With no `level`, the library chooses. Without `has_state`, calls must pass the state."""
        self.library, self.pointer = library, ctypes.c_void_p()
        self._interrupts: list[BaseException] = []
        # Any thread may let a result go, but only the handle's caller may give it back.
        self.unused: deque[int] = deque()
        self._give_back = library.for_python("give_back")
        address = 0 if weights is None else address_of(weights)
        numbers = map(ctypes.c_int64, (threads, -1 if level is None else level, address, has_state))
        self.check(library.for_python("open_with")(ctypes.byref(self.pointer), *numbers))
        weakref.finalize(self, _close, library, self.pointer, weights).atexit = False
        next(polls := _polls(self._interrupts))
        self._poll = _Poll(functools.partial(next, polls))
        library.for_python("set_poll")(self.pointer, self._poll)

    def check(self, error: bytes | None) -> None:
        if self._interrupts:
            raise self._interrupts.pop()
        if error:
            raise KilnError(error.decode(errors="replace"))

    def take_back(self) -> None:
        while self.unused:
            self._give_back(self.pointer, ctypes.c_void_p(self.unused.pop()))


def _close(library: Library, handle: ctypes.c_void_p, _weights: object) -> None:
    library.function(library.names.close)(handle)


class Loan:
    """A result's memory, which goes back to its handle when nothing refers to it."""

    def __init__(self, handle: Handle, address: int) -> None:
        self._handle, self._address = handle, address

    def __del__(self) -> None:
        self._handle.unused.append(self._address)
