"""A caching allocator for large calls on the CPU, and the hook through which IREE uses it.

IREE pools buffers of up to 64 MiB and maps a larger one afresh in each call, where the page faults
can cost more than the arithmetic. It has no hook for this. But a context resolves imports by name
when it is created, so with one letter of that name changed, it allocates through a module of ours.
"""

import contextlib
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from iree._runtime.libs import _runtime as rt

from torchkiln.runtime.call.signals import returning
from torchkiln.runtime.devices.hal import Device, import_memory
from torchkiln.runtime.memory import pages
from torchkiln.runtime.memory.buffers import address_of, aligned_zeros

MOST_POOLED_BY_IREE = 64 << 20
MOST_REUSED_BY_MALLOC = 32 << 20  # IREE's device for one thread has no pool.
LEAST_WORTH_SHARING = 4 << 20  # Of prepared weights.
_LEAST_KEPT = 4 << 20  # malloc reuses smaller blocks by itself.
_MOST_IDLE = 4

_IREES_MODULE, _OUR_MODULE = b"hal", b"Hal"
_FUNCTION = "device.queue.alloca"
_IMPORT = re.compile(rb"\x17\0\0\0([hH])al\.device\.queue\.alloca\0")  # A FlatBuffers string.


def keep_in_malloc(size: int) -> None:
    """Makes malloc keep this much from one call to the next, which spares each its page faults.

    glibc returns free memory to the system above twice the largest block that it has yet freed.
    """
    if 0 < size < MOST_REUSED_BY_MALLOC:
        np.empty(size, np.uint8)


class BlockCache:
    """Lends memory. A block comes back when its loan is freed."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE)

    def lend(self, size: int) -> np.ndarray:
        if size < _LEAST_KEPT:
            return aligned_zeros([max(size, 1)])
        block = self._take(size)
        loan = block[:size]
        weakref.finalize(loan, _give_back, weakref.ref(self._idle), block).atexit = False
        return loan

    def _take(self, size: int) -> np.ndarray:
        idle = [self._idle.popleft() for _ in range(len(self._idle))]
        fitting = [block for block in idle if size <= block.size <= 2 * size]
        if fitting:
            chosen = min(fitting, key=len)
            self._idle.extend(block for block in idle if block is not chosen)
            return chosen
        # Sizes have grown past the smaller ones, so those go before more is asked for.
        self._idle.extend(block for block in idle if block.size > size)
        idle.clear()
        try:
            return aligned_zeros([size + size // 8])  # Untouched pages cost nothing.
        except ValueError:  # More than an address can count.
            raise MemoryError from None


def _give_back(home: "weakref.ref[deque[np.ndarray]]", block: np.ndarray) -> None:
    if (idle := home()) is not None:
        idle.append(block)


class Allocator:
    """Serves one context. IREE's buffers do not keep their memory alive, so the loans must."""

    def __init__(self, device: Device) -> None:
        self.device, self._blocks = device, BlockCache()
        self._lend: Callable[[int], np.ndarray] = self._blocks.lend
        self._loans: list[Any] = []
        self._error: BaseException | None = None

    def as_module(self) -> rt.VmModule:
        interface = rt.PyModuleInterface(_OUR_MODULE.decode(), returning(self))
        interface.export(_FUNCTION, "0rIrrIiiII_r", Allocator._allocate)
        return interface.create()

    def _allocate(self, _device: Any, _queue: int, after: Any, done: Any, *request: int) -> Any:
        _pool, memory_type, usage, size, _flags = request
        try:
            if (fence := after.deref(rt.HalFence, True)) is not None:
                fence.wait()
            buffer = self._buffer(size, memory_type, usage)
            if (fence := done.deref(rt.HalFence, True)) is not None:
                fence.signal()
        except BaseException as error:
            self._error = error
            raise
        return buffer.ref

    def _buffer(self, size: int, memory_type: int, usage: int) -> rt.HalBuffer:
        self._loans.append(self._lend(size))
        return import_memory(self.device.allocator, self._loans[-1])

    @contextlib.contextmanager
    def starting(self, prepared: dict[tuple[int, int], np.ndarray]) -> Iterator[None]:
        """Makes a starting context prepare its weights in the copy that all contexts share.

        A later context stores the very bytes that the others are reading.
        """

        def lend(size: int) -> np.ndarray:
            if (key := (len(self._loans), size)) not in prepared:
                prepared[key] = pages.for_weights(max(size, 1))
            return prepared[key]

        self._lend = lend
        try:
            yield
        finally:
            self._lend = self._blocks.lend

    def take_error(self) -> BaseException | None:
        """Returns what was raised here, such as a lack of memory, which IREE hands back only as
        text.
        """
        error, self._error = self._error, None
        return error

    def hand_over(self) -> list[Any]:
        """Returns the loans that were made since this was last called."""
        loans, self._loans = self._loans, []
        return loans


def holding_its_loan(result: np.ndarray, loans: Sequence[np.ndarray]) -> np.ndarray:
    for loan in loans:
        if np.may_share_memory(result, loan):
            # Through a memoryview: a view of the array itself would refer to the whole block.
            offset = address_of(result) - address_of(loan)
            return np.frombuffer(loan.data, result.dtype, result.size, offset).reshape(result.shape)
    return result


def _find_import(image: np.ndarray) -> int | None:
    """Returns where the name of the allocating import starts, if the module allocates at all."""
    found = _IMPORT.search(image.data)
    return found.start(1) if found else None


def route(image: np.ndarray, *, to_blocks: bool) -> None:
    """Decides where the next context allocates. Those that exist stay as they are."""
    if (start := _find_import(image)) is not None:
        image[start] = (_OUR_MODULE if to_blocks else _IREES_MODULE)[0]


def as_compiled(image: np.ndarray) -> list[bytes | memoryview]:
    """Returns the image in pieces, however it is routed meanwhile."""
    if (start := _find_import(image)) is None:
        return [image.data]
    return [image[:start].data, _IREES_MODULE[:1], image[start + 1 :].data]
