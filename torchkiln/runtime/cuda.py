"""A CUDA device that any thread can use, that reuses its memory, and that outlives a failure."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import numpy as np

from torchkiln.common.dtypes import I8, DType, dtype_of
from torchkiln.runtime import blocks, libcuda
from torchkiln.runtime.buffers import bytes_of
from torchkiln.runtime.devices import (
    ELEMENT_TYPES,
    IREE_ERRORS,
    Device,
    keep_forever,
    process_lock,
    rt,
)
from torchkiln.runtime.pool import Pool
from torchkiln.runtime.resident import ALIGNMENT

_DLPACK_CUDA = 2
_DEVICE_MEMORY, _DEVICE_USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
# Without HOST_CACHED it would be write-combined, which is slow to read.
_STAGING_MEMORY = int(
    rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE | rt.MemoryType.HOST_CACHED
)
_STAGING_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_STAGING_BYTES = 8 << 20
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CudaDevice(Device):
    def __init__(self, uri: str) -> None:
        number = int(uri.partition("://")[2])
        self.dlpack, self._context = (_DLPACK_CUDA, number), libcuda.Context(number)
        self._pool, self._staging_lock = Pool(), threading.Lock()
        with self._context:  # IREE replaces the current context, which must not be the caller's.
            super().__init__(uri)
            # Page-locked memory, which every transfer passes through.
            self._staging = self.allocator.allocate_buffer(
                _STAGING_MEMORY, _STAGING_USAGE, _STAGING_BYTES
            )
        self._staged = self._staging.map().asarray([_STAGING_BYTES], np.dtype(np.uint8))
        self.name = self._context.device_name

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._context:
            try:
                yield
            except IREE_ERRORS:
                self._recover()
                raise

    def _recover(self) -> None:
        """IREE's queue refuses all work after a failure. Buffers stay valid in a new one."""
        with process_lock():
            try:
                nothing = rt.HalCommandBuffer(self.hal)
                nothing.end()
                self._execute(nothing)
            except IREE_ERRORS:
                keep_forever(self.hal)
                with contextlib.suppress(*IREE_ERRORS):  # The first error says more.
                    self._open()

    def trim(self) -> None:
        self._pool.trim()

    def allocate(
        self, size: int, memory_type: int = _DEVICE_MEMORY, usage: int = _DEVICE_USAGE
    ) -> rt.HalBuffer:
        return self._pool.take(self.allocator, memory_type, usage, size)

    def upload(self, array: np.ndarray, keep: list[object]) -> rt.HalBufferView:
        with self.in_use(), self._staging_lock:
            buffer = self.allocate(array.nbytes)
            for start, piece in _pieces(array):
                self._staged[: piece.size] = piece
                self._transfer(self._staging, 0, buffer, start, piece.size)
        return rt.HalBufferView(buffer, array.shape, ELEMENT_TYPES[dtype_of(array)])

    def download(self, view: rt.HalBufferView, dtype: np.dtype) -> np.ndarray:
        array = np.empty(view.shape, dtype)
        with self.in_use(), self._staging_lock:
            for start, piece in _pieces(array):
                self._transfer(view.get_buffer(), start, self._staging, 0, piece.size)
                piece[:] = self._staged[: piece.size]
        return array

    def duplicate(self, view: rt.HalBufferView, dtype: DType) -> rt.HalBufferView:
        with self.in_use():
            buffer = self.allocate(view.byte_length)
            if view.byte_length:
                self._transfer(view.get_buffer(), 0, buffer, 0, view.byte_length)
        return rt.HalBufferView(buffer, view.shape, ELEMENT_TYPES[dtype])

    def addresses(self, view: rt.HalBufferView) -> range:
        """Empty for memory that IREE cannot export."""
        try:
            capsule = self.hal.create_dlpack_capsule(view, _DLPACK_CUDA, 0)
        except IREE_ERRORS:
            return range(0)
        start = ctypes.c_size_t.from_address(_pointer_in(capsule, b"dltensor")).value
        return range(start, start + view.byte_length)

    def detach(self, view: rt.HalBufferView, dtype: DType, fresh: list[range]) -> rt.HalBufferView:
        """With no copy, unless it is an input, a weight or an earlier result."""
        view = rt.HalBufferView(view.get_buffer(), view.shape, ELEMENT_TYPES[dtype])
        own = self.addresses(_as_bytes(view.get_buffer(), view.byte_length))
        for free in fresh if own and own.start % ALIGNMENT == 0 else ():
            if own[0] in free and own[-1] in free:
                fresh.remove(free)
                fresh += [range(free.start, own.start), range(own.stop, free.stop)]
                return view
        return self.duplicate(view, dtype)

    def _transfer(
        self, source: rt.HalBuffer, start: int, target: rt.HalBuffer, place: int, count: int
    ) -> None:
        commands = rt.HalCommandBuffer(self.hal)
        commands.copy(source, target, start, place, count, end=True)
        self._execute(commands)

    def _execute(self, commands: rt.HalCommandBuffer) -> None:
        done = self.hal.create_semaphore(0)
        self.hal.queue_execute(commands, [], [(done, 1)])
        done.wait(1)


def _as_bytes(buffer: rt.HalBuffer, count: int) -> rt.HalBufferView:
    return rt.HalBufferView(buffer, [count], ELEMENT_TYPES[I8])


def _pieces(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    content = bytes_of(array)
    for start in range(0, content.size, _STAGING_BYTES):
        yield start, content[start : start + _STAGING_BYTES]


class Allocator(blocks.Allocator):
    """Takes a module's own buffers from the pool too. Its loans are ranges of addresses."""

    _device: CudaDevice

    def _buffer(self, size: int, memory_type: int, usage: int) -> rt.HalBuffer:
        buffer = self._device.allocate(size, memory_type, usage)
        self._loans.append(self._device.addresses(_as_bytes(buffer, size)))
        return buffer
