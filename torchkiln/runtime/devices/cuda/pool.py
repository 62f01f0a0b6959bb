"""GPU buffers, kept from one call to the next.

IREE's own cache needs sizes to match exactly, and on CUDA frees each buffer twice as it shrinks.
"""

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from iree._runtime.libs import _runtime as rt

from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.hal import IREE_ERRORS

_LARGE_BYTES = 64 << 20
_MOST_IDLE_SHARE = 4  # Idle memory, as a multiple of the largest buffer.


def size_class(size: int) -> int:
    """Rounds a size up by at most a quarter, or a sixteenth if large, so that near sizes share
    memory.
    """
    step = max(1 << size.bit_length() >> (3 if size < _LARGE_BYTES else 5), 256)
    return max(size + -size % step, step)


class _Request(NamedTuple):
    memory_type: int
    usage: int
    size: int
    stream: int | None  # The caller's. Its queued work may still use a buffer that seems idle.


class Kept:
    """A buffer that the pool keeps.

    A view, a queued command or another library's tensor may each refer to it. Only IREE's reference
    count knows of them all. That count is the first word of every IREE object.
    """

    def __init__(self, buffer: rt.HalBuffer, addresses: range) -> None:
        self._buffer, self.addresses = buffer, addresses
        self.was_exported = False
        self.is_on_host = bool(buffer.memory_type() & int(rt.MemoryType.HOST_VISIBLE))
        address = int(repr(buffer.ref).rpartition(" at ")[2].rstrip(">"), 16)
        self._references = ctypes.c_int32.from_address(address)

    @property
    def is_idle(self) -> bool:
        return self._references.value == 1

    def lend(self) -> rt.HalBuffer:
        if self.was_exported:
            # Another library lets go of a tensor when its work is queued, on whichever stream.
            driver.wait_for_all_streams()
            self.was_exported = False
        return self._buffer.ref.deref(rt.HalBuffer)


class BufferPool:
    def __init__(self, span: Callable[[rt.HalBuffer, int], range]) -> None:
        self._span = span
        self._kept: dict[_Request, list[Kept]] = defaultdict(list)
        self._lock = threading.RLock()

    def take(
        self,
        allocator: rt.HalAllocator,
        memory_type: int,
        usage: int,
        size: int,
        stream: int | None,
    ) -> tuple[Kept, rt.HalBuffer]:
        """Returns the first idle buffer that fits, so that calls alike get the same addresses."""
        request = _Request(memory_type, usage, size_class(size), stream)
        with self._lock:
            for kept in self._kept[request]:
                if kept.is_idle:
                    return kept, kept.lend()
            new = self._allocate(allocator, request)
            kept = Kept(new, self._span(new, request.size))
            buffer = kept.lend()
            self._kept[request].append(kept)
            return kept, buffer

    def take_again(self, wanted: Sequence[weakref.ref[Kept]]) -> list[rt.HalBuffer] | None:
        with self._lock:
            idle = [kept for find in wanted if (kept := find()) and kept.is_idle]
            return [kept.lend() for kept in idle] if len(idle) == len(wanted) else None

    def note_export(self, address: int) -> None:
        with self._lock:
            for kept in itertools.chain.from_iterable(self._kept.values()):
                kept.was_exported |= address in kept.addresses

    def _allocate(self, allocator: rt.HalAllocator, request: _Request) -> rt.HalBuffer:
        idle = [key.size for key, alike in self._kept.items() for kept in alike if kept.is_idle]
        if sum(idle) > _MOST_IDLE_SHARE * max(*idle, request.size, _LARGE_BYTES):
            self.trim()
        with contextlib.suppress(*IREE_ERRORS):
            return allocator.allocate_buffer(*request[:3])
        self.trim()
        return allocator.allocate_buffer(*request[:3])

    def trim(self) -> None:
        with self._lock:
            busy = {key: [x for x in alike if not x.is_idle] for key, alike in self._kept.items()}
            self._kept = defaultdict(list, busy)
