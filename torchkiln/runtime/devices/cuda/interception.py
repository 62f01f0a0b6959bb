"""Hooks on the functions of the driver through which IREE gives a device its work."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import c_uint
from typing import Any

from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.cuda.alias import Slots, address_of
from torchkiln.runtime.devices.cuda.driver import Word

LAUNCH, UPLOAD, COPY = "cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemcpyAsync"
LOCK_PAGES, FREE = "cuMemHostRegister", "cuMemFreeAsync"
PARAMETERS: dict[str, list[Any]] = {
    LAUNCH: [Word, *[c_uint] * 7, Word, Word, Word],
    UPLOAD: [Word] * 4,
    COPY: [Word] * 4,
    "cuMemsetD8Async": [Word, ctypes.c_uint8, Word, Word],
    "cuMemsetD16Async": [Word, ctypes.c_uint16, Word, Word],
    "cuMemsetD32Async": [Word, c_uint, Word, Word],
    LOCK_PAGES: [Word, Word, c_uint],
    FREE: [Word, Word],
}

# Takes a function's name, the function itself and IREE's arguments. Returns the driver's status.
Hook = Callable[..., int]


class Interceptor:
    """One IREE driver's calls pass through Python only while there is a hook."""

    def __init__(self, slots: Slots) -> None:
        self._hooks: list[Hook] = []
        self._swaps = []
        for name, parameters in PARAMETERS.items():
            type, own = ctypes.CFUNCTYPE(ctypes.c_int, *parameters), slots[name].value
            listener = type(functools.partial(self._listen, name, type(own or 0)))
            self._swaps.append((slots[name], own, listener))

    def _listen(self, name: str, function: Callable[..., int], *arguments: Any) -> int:
        for hook in self._hooks:
            function = functools.partial(hook, name, function)
        return function(*arguments)

    @contextlib.contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Nothing else may use the device meanwhile."""
        earlier = self._hooks
        try:
            self._hooks = [*earlier, hook]
            for slot, _, listener in self._swaps:
                slot.value = address_of(listener)
            yield
        finally:
            self._hooks = earlier
            for slot, own, _ in () if earlier else self._swaps:
                slot.value = own


def redirected(stream: int, name: str, function: Callable[..., int], *arguments: Any) -> int:
    """A hook that moves IREE's work to another stream, so that IREE finds nothing to wait for.

    It waits only where the host is to read or to reuse the memory.
    """
    if name == LOCK_PAGES:
        return function(*arguments)
    place = -3 if name == LAUNCH else -1
    status = function(*arguments[:place], stream, *arguments[place:][1:])
    addresses = () if name == LAUNCH else arguments[: 2 if name == COPY else 1]
    if status or (name != FREE and all(map(driver.is_device_memory, addresses))):
        return status
    return int(driver.library().cuStreamSynchronize(Word(stream)))
