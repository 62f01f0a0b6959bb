"""IREE devices: opened once in a process, and never freed.

Freeing one would crash any output that still points into its memory, and in a forked child would
wait for threads that do not exist there.
"""

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

# The native half of `iree.runtime`. Its Python half imports ml_dtypes, which takes 0.7 s.
from iree._runtime.libs import _runtime as rt

from torchkiln.common.cores import usable_cores
from torchkiln.common.cpus import MOST_SCRATCH
from torchkiln.common.dtypes import BF16, BY_NAME, DType, dtype_of
from torchkiln.common.errors import UnavailableError
from torchkiln.runtime.memory.buffers import (
    INPUT_ALIGNMENT,
    address_of,
    aligned_copy,
    aligned_zeros,
    bytes_of,
)

MOST_THREADS = 64  # IREE's limit for one executor.
IREE_ERRORS = (RuntimeError, ValueError, LookupError, MemoryError)
THREADED_CPU = "local-task"
_SPIN_MICROSECONDS = 0
_DEVICE_MEMORY = int(rt.MemoryType.DEVICE_LOCAL)
_SHARED_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_HOST_MEMORY = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
# With any of these set, IREE loads MPI as it opens a device, and fails where there is none.
MPI_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")
_NOTHING = aligned_zeros([INPUT_ALIGNMENT])

rt.disable_leak_checker()


def _element_type(dtype: DType) -> Any:
    kind = (
        "BOOL"
        if dtype.name == "bool"
        else "BFLOAT"
        if dtype is BF16
        else "FLOAT"
        if dtype.is_float
        else "INT"
    )
    return getattr(rt.HalElementType, f"{kind}_{8 * dtype.bytes}")


ELEMENT_TYPES = {dtype: _element_type(dtype) for dtype in BY_NAME.values()}


def keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def reason_of(error: Exception) -> str:
    """Returns an IREE status, without its source location and call stack."""
    parts = [part.strip() for part in str(error).split("\n")[0].split(";")]
    return "; ".join(parts[1:3]) or parts[0]


def import_memory(allocator: rt.HalAllocator, array: np.ndarray) -> rt.HalBuffer:
    return allocator.import_host_allocation(array, _HOST_MEMORY, _USAGE)


@contextlib.contextmanager
def _without_mpi() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in MPI_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


class Device:
    """A device with memory of its own."""

    dlpack: tuple[int, int] | None = None
    name: str | None = None  # As its driver gives it.
    _UPLOADS = _DEVICE_MEMORY, int(rt.BufferUsage.DEFAULT)
    _DOWNLOADS = _SHARED_MEMORY, _USAGE

    def __init__(self, uri: str) -> None:
        self.uri, self.instance = uri, _instance()
        # On a GPU each context would hold a copy of the weights, so calls take turns.
        self.turn = threading.Lock()
        self._open()
        keep_forever(self)

    def _open(self) -> None:
        driver = rt.create_hal_driver(self.uri)
        with _without_mpi():
            self.hal = (
                driver.create_device_by_uri(self.uri)
                if "://" in self.uri
                else driver.create_default_device()
            )
        self.allocator = self.hal.allocator

    def in_use(self) -> AbstractContextManager[object]:
        """Returns a context that a thread holds while it has IREE work with the device."""
        return contextlib.nullcontext()

    @property
    def callers_stream(self) -> int | None:
        """The stream that this thread's work is queued on, if nothing waits for that work."""
        return None

    def note_foreign_use(self, view: rt.HalBufferView) -> None:
        """Records that work on any stream may still use a buffer after it has been let go."""

    def trim(self) -> None:
        """Gives back the memory that is kept for later calls."""

    def wait_for_others(self) -> None:
        """Waits for the work that other libraries have queued on the device."""

    def upload(self, array: np.ndarray, keep: list[object]) -> rt.HalBufferView:
        """Copies an array to the device. The view is valid while `keep` lives."""
        # Shaders read whole 32-bit words, even of a tensor of bytes.
        content = np.zeros(max(array.nbytes + -array.nbytes % 4, 4), np.uint8)
        content[: array.nbytes] = bytes_of(array)
        buffer = self.allocator.allocate_buffer_copy(*self._UPLOADS, self.hal, content)
        return rt.HalBufferView(buffer, array.shape, ELEMENT_TYPES[dtype_of(array)])

    def download(self, view: rt.HalBufferView, dtype: np.dtype) -> np.ndarray:
        if 0 in view.shape:
            return np.zeros(view.shape, dtype)
        return self._copy(view, *self._DOWNLOADS).map().asarray(view.shape, dtype).copy()

    def duplicate(self, view: rt.HalBufferView, dtype: DType) -> rt.HalBufferView:
        """Copies a view into a buffer that nothing else refers to, and that can be exported."""
        if 0 in view.shape:
            return self.upload(np.zeros(view.shape, dtype.numpy), [])
        buffer = self._copy(view, _DEVICE_MEMORY, int(rt.BufferUsage.DEFAULT))
        return rt.HalBufferView(buffer, view.shape, ELEMENT_TYPES[dtype])

    def detach(self, view: rt.HalBufferView, dtype: DType, fresh: list[range]) -> rt.HalBufferView:
        """Hands a result to the caller as its own.

        `fresh` is the memory that its call allocated.
        """
        return self.duplicate(view, dtype)

    def _copy(self, view: rt.HalBufferView, memory: int, usage: int) -> rt.HalBuffer:
        source, done = view.get_buffer(), self.hal.create_semaphore(0)
        target = self.allocator.allocate_buffer(
            memory, usage, source.byte_length() + -source.byte_length() % 4
        )
        self.hal.queue_copy(source, target, [], [(done, 1)])
        done.wait(1)
        return target

    def from_dlpack(self, capsule: object, dtype: DType) -> rt.HalBufferView:
        view = self.hal.from_dlpack_capsule(capsule)
        return rt.HalBufferView(view.get_buffer(), view.shape, ELEMENT_TYPES[dtype])

    def to_dlpack(self, view: rt.HalBufferView, dtype: DType, kind: int, number: int) -> object:
        if dtype.name.startswith("u"):  # IREE's integers have no sign.
            view = rt.HalBufferView(
                view.get_buffer(), view.shape, getattr(rt.HalElementType, f"UINT_{8 * dtype.bytes}")
            )
        return self.hal.create_dlpack_capsule(view, kind, number)


class MetalDevice(Device):
    """A Metal device, whose inputs are written straight into memory that the GPU shares.

    Otherwise they would pass through the 128 KiB in which IREE also keeps kernels' arguments.
    """

    _UPLOADS = _DOWNLOADS = _SHARED_MEMORY | int(rt.MemoryType.HOST_CACHED), _USAGE

    def _open(self) -> None:
        # An earlier compiler ignores the pragma that turns fast math off.
        if int((release := platform.mac_ver()[0]).partition(".")[0] or 15) < 15:
            raise UnavailableError(
                f"Metal on macOS {release} would compile the module with fast math, which gives "
                "wrong results. Upgrade to macOS 15, or compile the model with --target cpu."
            )
        super()._open()


class HostDevice(Device):
    """The CPU, which reads inputs and hands over outputs without copying them."""

    def upload(self, array: np.ndarray, keep: list[object]) -> rt.HalBufferView:
        flags = array.flags
        if not (flags.c_contiguous and flags.writeable) or address_of(array) % INPUT_ALIGNMENT:
            array = aligned_copy(array)
        memory = (
            _NOTHING if not array.size else bytes_of(array) if dtype_of(array) is BF16 else array
        )
        keep.append(buffer := import_memory(self.allocator, memory))
        keep.append(array)
        return rt.HalBufferView(buffer, array.shape, ELEMENT_TYPES[dtype_of(array)])

    def download(self, view: rt.HalBufferView, dtype: np.dtype) -> np.ndarray:
        shape = view.shape
        return np.zeros(shape, dtype) if 0 in shape else view.map().asarray(shape, dtype)


_lock = threading.RLock()
_devices: dict[tuple[str, int], Device] = {}
_instances: list[rt.VmInstance] = []


def process_lock() -> AbstractContextManager[object]:
    """Returns the process's lock. It is free in a forked child, whoever held it in the parent."""
    return _lock


def _instance() -> rt.VmInstance:
    with _lock:
        if not _instances:
            _instances.append(rt.VmInstance())
            keep_forever(_instances[0])
        return _instances[0]


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def task_flags(threads: int) -> list[str]:
    return [
        f"--task_topology_group_count={threads}",
        f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
        f"--task_worker_local_memory={MOST_SCRATCH}",
    ]


def thread_count(threads: int | None) -> int:
    return min(threads or usable_cores(), MOST_THREADS)


def open_cpu(threads: int) -> Device:
    """Opens the CPU. Modules that ask for the same number of threads share them."""
    with _lock:
        if ("cpu", threads) not in _devices:
            rt.parse_flags(*task_flags(threads))
            _devices["cpu", threads] = HostDevice(THREADED_CPU if threads > 1 else "local-sync")
        return _devices["cpu", threads]


def open_gpu(uri: str, make: Callable[[str], Device] = Device) -> Device:
    driver = uri.partition("://")[0]
    with _lock:
        if (uri, 0) not in _devices:
            if driver not in rt.HalDriver.query():
                raise UnavailableError(
                    f"this build of iree-base-runtime has no {driver} driver. Run the module "
                    "on a machine that has one, or compile it with --target cpu."
                )
            try:
                _devices[uri, 0] = make(uri)
            except IREE_ERRORS as error:
                raise UnavailableError(
                    f"cannot open the device '{uri}': {reason_of(error)}. Check the GPU and its "
                    "driver, or compile the model with --target cpu."
                ) from None
        return _devices[uri, 0]
