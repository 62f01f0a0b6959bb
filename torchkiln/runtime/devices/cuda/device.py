"""A CUDA device that any thread can use, that reuses its memory, and that outlives a failure."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
from iree._runtime.libs import _runtime as rt

from torchkiln.common.dtypes import I8, DType, dtype_of
from torchkiln.common.errors import KilnError
from torchkiln.runtime.devices.cuda import alias, driver
from torchkiln.runtime.devices.cuda.interception import Interceptor, redirected
from torchkiln.runtime.devices.cuda.pool import BufferPool, Kept
from torchkiln.runtime.devices.cuda.profiler import KernelTimer
from torchkiln.runtime.devices.hal import (
    ELEMENT_TYPES,
    IREE_ERRORS,
    Device,
    keep_forever,
    process_lock,
)
from torchkiln.runtime.memory import caching_allocator
from torchkiln.runtime.memory.buffers import address_of, bytes_of
from torchkiln.runtime.memory.device_array import ALIGNMENT

_DLPACK_CUDA = 2
_DEVICE_MEMORY, _DEVICE_USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _replays_graphs() -> bool:
    choice = os.environ.get("KILN_CUDA_GRAPHS") or "1"
    if choice not in ("0", "1"):
        raise KilnError(f"KILN_CUDA_GRAPHS must be 0 or 1, not '{choice}'.")
    return choice == "1"


def lies_in(inner: range, outer: range) -> bool:
    """Returns whether one range of addresses lies in another.

    An empty one, which may be unknown, does not.
    """
    return bool(inner) and inner[0] in outer and inner[-1] in outer


class CudaDevice(Device):
    replayed_calls = 0

    def __init__(self, uri: str) -> None:
        number = int(uri.partition("://")[2])
        self.dlpack, self._context = (_DLPACK_CUDA, number), driver.Context(number)
        self.name, self.arch = self._context.card.name, self._context.card.arch
        self.pool, self._thread = BufferPool(self.span), threading.local()
        with self._context:  # IREE replaces the current context, which must not be the caller's.
            super().__init__(uri)
            self._own_stream = driver.Stream()

    def _open(self) -> None:
        with alias.noting_slots() as slots:
            super()._open()
        self.interceptor, self._replays_graphs = (
            Interceptor(slots) if slots else None,
            _replays_graphs(),
        )
        hal = rt.create_hal_module(self.instance, self.hal)
        self._subspan = rt.VmContext(self.instance, [hal]), hal.lookup_function("buffer.subspan")

    @property
    def stream(self) -> driver.Stream:
        return getattr(self._thread, "stream", None) or self._own_stream

    @property
    def callers_stream(self) -> int | None:
        return self.stream.callers

    @contextlib.contextmanager
    def on_stream(self, callers: int | None) -> Iterator[None]:
        earlier = self.stream
        try:
            self._thread.stream = None if callers is None else driver.Stream(callers)
            yield
        finally:
            self._thread.stream = earlier

    @property
    def replays_graphs(self) -> bool:
        return self._replays_graphs and not getattr(self._thread, "timer", None)

    @contextlib.contextmanager
    def timing_kernels(self) -> Iterator[KernelTimer]:
        """Times the kernels of this thread's calls."""
        try:
            self._thread.timer = timer = KernelTimer(self._context)
            yield timer
        finally:
            self._thread.timer = None

    def hooks(self) -> AbstractContextManager[object]:
        """Returns the context that gives a call through IREE this thread's stream or timer."""
        stream, hook = self.callers_stream, getattr(self._thread, "timer", None)
        hook = hook if stream is None else functools.partial(redirected, stream)
        return (
            self.interceptor.hooked(hook) if self.interceptor and hook else contextlib.nullcontext()
        )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._context:
            try:
                yield
            except BaseException:
                self._recover()
                raise

    def _recover(self) -> None:
        """Waits for what a call left in IREE's queue, which a recording must not hear.

        After a failure the queue refuses all work. Buffers stay valid in a new one.
        """
        with process_lock():
            try:
                nothing = rt.HalCommandBuffer(self.hal)
                nothing.end()
                done = self.hal.create_semaphore(0)
                self.hal.queue_execute(nothing, [], [(done, 1)])
                done.wait(1)
            except IREE_ERRORS:
                keep_forever((self.hal, self.interceptor))
                with contextlib.suppress(*IREE_ERRORS):  # The first error says more.
                    self._open()

    def wait_for_others(self) -> None:
        with self.in_use():
            driver.wait_for_all_streams()

    def note_foreign_use(self, view: rt.HalBufferView) -> None:
        self.pool.note_export(self.addresses(view).start)

    def copy_out(self, view: rt.HalBufferView, address: int) -> None:
        with self.in_use():
            self.stream.copy("DtoD", address, self.addresses(view).start, view.byte_length)

    def to_dlpack(self, view: rt.HalBufferView, dtype: DType, kind: int, number: int) -> object:
        self.note_foreign_use(view)
        return super().to_dlpack(view, dtype, kind, number)

    def trim(self) -> None:
        self.pool.trim()

    @property
    def bytes_allocated(self) -> int:
        """Returns the bytes that have been allocated so far, whether or not they were freed."""
        counts = self.allocator.statistics
        return int(counts["host_bytes_allocated"] + counts["device_bytes_allocated"])

    def _filled(self, kind: str, source: int, count: int) -> rt.HalBuffer:
        with self.in_use():
            _, buffer = self.pool.take(
                self.allocator, _DEVICE_MEMORY, _DEVICE_USAGE, count, self.callers_stream
            )
            self.stream.copy(kind, self.span(buffer, count).start, source, count)
        return buffer

    def upload(self, array: np.ndarray, keep: list[object]) -> rt.HalBufferView:
        content = bytes_of(array)
        buffer = self._filled("HtoD", address_of(content), content.size)
        return rt.HalBufferView(buffer, array.shape, ELEMENT_TYPES[dtype_of(array)])

    def download(self, view: rt.HalBufferView, dtype: np.dtype) -> np.ndarray:
        array = np.empty(view.shape, dtype)
        with self.in_use():
            if not (source := self.addresses(view)):
                self.stream.run([], waits=True)
                with self.turn:  # It goes through IREE's queue.
                    return super().download(view, dtype)
            self.stream.copy("DtoH", address_of(array), source.start, array.nbytes)
        return array

    def duplicate(self, view: rt.HalBufferView, dtype: DType) -> rt.HalBufferView:
        if not (source := self.addresses(view)):
            return self.upload(self.download(view, dtype.numpy), [])
        buffer = self._filled("DtoD", source.start, len(source))
        return rt.HalBufferView(buffer, view.shape, ELEMENT_TYPES[dtype])

    def addresses(self, view: rt.HalBufferView) -> range:
        return self.span(view.get_buffer(), view.byte_length)

    def span(self, buffer: rt.HalBuffer, count: int) -> range:
        """Returns the addresses of a buffer's first bytes.

        They are empty if IREE cannot export it.
        """
        try:
            view = rt.HalBufferView(buffer, [count], ELEMENT_TYPES[I8])
            capsule = self.hal.create_dlpack_capsule(view, _DLPACK_CUDA, 0)
        except IREE_ERRORS:
            return range(0)
        start = ctypes.c_size_t.from_address(_pointer_in(capsule, b"dltensor")).value
        return range(start, start + count)

    def part_of(self, buffer: rt.HalBuffer, offset: int, count: int) -> rt.HalBuffer:
        (context, function), arguments = self._subspan, rt.VmVariantList(3)
        arguments.push_ref(buffer)
        arguments.push_int(offset)
        arguments.push_int(count)
        context.invoke(function, arguments, results := rt.VmVariantList(1))
        return results.get_as_object(0, rt.HalBuffer)

    def detach(self, view: rt.HalBufferView, dtype: DType, fresh: list[range]) -> rt.HalBufferView:
        """Hands a result to the caller.

        It is copied only if it is an input, a weight or an earlier result.
        """
        view = rt.HalBufferView(view.get_buffer(), view.shape, ELEMENT_TYPES[dtype])
        own = self.addresses(view)
        for free in fresh if own.start % ALIGNMENT == 0 else ():
            if lies_in(own, free):
                fresh.remove(free)
                fresh += [range(free.start, own.start), range(own.stop, free.stop)]
                return view
        return self.duplicate(view, dtype)


class CudaAllocator(caching_allocator.Allocator):
    """Takes a module's own buffers from the pool too. Its loans are ranges of addresses."""

    device: CudaDevice
    lent: list[Kept] | None = None  # While a call is recorded.

    def _buffer(self, size: int, memory_type: int, usage: int) -> rt.HalBuffer:
        device = self.device
        kept, buffer = device.pool.take(
            device.allocator, memory_type, usage, size, device.callers_stream
        )
        self._loans.append(self.device.span(buffer, size))
        if self.lent is not None:
            self.lent.append(kept)
        return buffer
