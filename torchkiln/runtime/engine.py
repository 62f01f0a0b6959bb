"""A loaded module's code and weights, which all of its states share."""

import contextlib
import ctypes
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from iree._runtime.libs import _runtime as rt
from iree._runtime_libs.version import VERSION

from torchkiln.common.cpus import host_architecture, host_level
from torchkiln.common.errors import KilnError, UnavailableError
from torchkiln.common.signature import ABORTED
from torchkiln.runtime.call import signals
from torchkiln.runtime.devices import vulkan
from torchkiln.runtime.devices.cuda.device import CudaAllocator, CudaDevice
from torchkiln.runtime.devices.cuda.graph_replay import Replays
from torchkiln.runtime.devices.hal import (
    IREE_ERRORS,
    MOST_THREADS,
    THREADED_CPU,
    Device,
    MetalDevice,
    open_cpu,
    open_gpu,
    process_lock,
    reason_of,
    thread_count,
)
from torchkiln.runtime.devices.scheduler_policy import without_preempting
from torchkiln.runtime.format import weights as weights_file
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.levels import LevelCode, best_level, levels_of
from torchkiln.runtime.memory import caching_allocator, ownership
from torchkiln.runtime.memory.buffers import address_of

# Below this many operations, waking other threads costs more than they save.
_LEAST_THREADED_WORK = 1 << 20
_PARAMETER_SCOPE = "kiln"
_DEVICES = {"cuda": CudaDevice, "metal": MetalDevice}


def check_host(archive: Archive, name: str) -> None:
    """Refuses a module whose code this machine cannot run."""
    metadata = archive.metadata
    written, running = metadata.versions["iree"], VERSION
    if _release(written) > _release(running):
        raise UnavailableError(
            f"{name} needs IREE's runtime {written}, and {running} is installed. Upgrade torchkiln."
        )
    if metadata.target != "cpu":
        return
    remedy = f" Compile it with --cpu {here.name}." if (here := host_level()) else ""
    if metadata.hardware["architecture"] != host_architecture():
        raise UnavailableError(
            f"{name} is for {metadata.hardware['architecture']}, not {host_architecture()}.{remedy}"
        )
    if metadata.library and sys.platform != "linux":
        raise UnavailableError(f"{name} is a library for Linux. Use the model's .vmfb here.")
    if missing := best_level(archive).missing_features:
        raise UnavailableError(
            f"{name} needs CPU features that this machine lacks: {', '.join(missing)}.{remedy}"
        )


def can_run(archive: Archive) -> bool:
    try:
        check_host(archive, "the module")
    except UnavailableError:
        return False
    return True


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


class Parameters(NamedTuple):
    """The weights that code names but does not hold."""

    memory: np.ndarray
    entries: dict[str, np.ndarray]  # Parts of that memory.


class _Context(NamedTuple):
    hal: rt.HalDevice
    vm: rt.VmContext
    allocator: caching_allocator.Allocator | None
    held: list[np.ndarray]  # What the module's initializers allocated.
    replays: Replays | None
    interrupts: list[BaseException]  # What a signal's handler has raised during a loop.


class Session:
    """The module on one device. Each concurrent call has a context of its own."""

    def __init__(self, engine: "Engine", device: Device, is_large: bool) -> None:
        self.device, self._process = device, os.getpid()
        self._idle: list[_Context] = []
        self._weights, self._image, self._is_large = engine.parameters, engine.level.image, is_large
        self._memory, self._has_workers = engine.memory, device.uri == THREADED_CPU
        self._module = (
            ownership.module_over(device.instance, self._image)
            if self._has_workers
            else rt.VmModule.wrap_buffer(device.instance, self._image.data)
        )
        self._mapped = engine.mapped
        self._reuses_contexts = not (
            engine.archive.metadata.target == "vulkan" and vulkan.replays_copies(self._image)
        )
        self._file = None if self._weights is None else self._file_of(self._weights.memory)
        self._functions = {
            x.name: self._module.lookup_function(x.name)
            for x in engine.archive.metadata.entry_points
        }
        self._run = without_preempting if self._has_workers else operator.call
        self._on_cpu, self._prepared = engine.on_cpu, engine.prepared

    def _new_allocator(self) -> caching_allocator.Allocator | None:
        if isinstance(self.device, CudaDevice):
            return CudaAllocator(self.device)
        return caching_allocator.Allocator(self.device) if self._is_large else None

    def _file_of(self, weights: np.ndarray) -> rt.FileHandle | None:
        if self._has_workers:
            return ownership.file_over(weights)
        # Given memory, IREE's CUDA driver would keep all of it page-locked. A file it just reads.
        if self._mapped is not None and isinstance(self.device, CudaDevice):
            return rt.FileHandle.wrap_fd(self._mapped.descriptor)
        return None

    def _index_of(self, weights: Parameters) -> rt.ParameterIndex:
        index = rt.ParameterIndex()
        for name, entry in weights.entries.items():
            if self._file is None:
                index.add_buffer(name, entry.data)
            else:
                start = address_of(entry) - address_of(weights.memory)
                index.add_from_file_handle(name, self._file, entry.size, offset=start)
        return index

    def _new_context(self) -> _Context:
        instance, hal = self.device.instance, self.device.hal
        modules = [rt.create_hal_module(instance, hal), self._module]
        if self._weights is not None:
            provider = self._index_of(self._weights).create_provider(scope=_PARAMETER_SCOPE)
            modules.insert(0, rt.create_io_parameters_module(instance, provider))
        modules.insert(0, signals.poller(interrupts := list[BaseException]()))
        allocator = self._new_allocator()
        if allocator:
            modules.insert(0, allocator.as_module())
        if self._has_workers:
            modules.insert(0, ownership.owner_of(self._memory))
        with process_lock(), contextlib.ExitStack() as stack:
            if self._mapped is not None:
                self._mapped.check_unchanged()
                stack.callback(self._mapped.check_unchanged)
            if allocator and self._prepared is not None:
                stack.enter_context(allocator.starting(self._prepared))
            caching_allocator.route(self._image, to_blocks=allocator is not None)
            vm = rt.VmContext(instance, modules)
        held = allocator.hand_over() if allocator else []
        replays = Replays(allocator) if isinstance(allocator, CudaAllocator) else None
        return _Context(hal, vm, allocator, held if self._on_cpu else [], replays, interrupts)

    def invoke(
        self, name: str, arguments: Sequence[rt.HalBufferView]
    ) -> tuple[list[rt.HalBufferView], Sequence[Any]]:
        """Returns the results, and the memory lent for them.

        On the CPU it must live as long as they do.
        """

        def through_iree() -> tuple[list[rt.HalBufferView], Sequence[Any]]:
            inputs = rt.VmVariantList(len(arguments))
            for argument in arguments:
                inputs.push_ref(argument)
            outputs, loans = self.call(name, inputs)
            return [outputs.get_as_object(i, rt.HalBufferView) for i in range(len(outputs))], loans

        if self._on_cpu:
            return through_iree()
        with self.device.turn, self.device.in_use():
            # The device may have been opened again, after a failure.
            self._idle = [context for context in self._idle if context.hal is self.device.hal]
            if not isinstance(device := self.device, CudaDevice):
                return through_iree()
            if not self._idle:
                with device.on_stream(None):  # Calls on any stream may read what it prepares.
                    self._idle.append(self._new_context())

            def hooked() -> tuple[list[rt.HalBufferView], Sequence[Any]]:
                with device.hooks():
                    return through_iree()

            replays = self._idle[-1].replays if device.replays_graphs else None
            return replays.invoke(name, arguments, hooked) if replays else hooked()

    def call(self, name: str, inputs: rt.VmVariantList) -> tuple[rt.VmVariantList, Sequence[Any]]:
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        allocator, outputs = context.allocator, rt.VmVariantList(1)
        mapped = self._mapped if self._on_cpu else None  # A GPU has its own copy by now.
        try:
            if mapped is not None:
                mapped.check_unchanged()
            self._run(context.vm.invoke, self._functions[name], inputs, outputs)
            if mapped is not None:
                mapped.check_unchanged()
        except IREE_ERRORS as error:
            caught = context.interrupts.pop() if context.interrupts else None
            with contextlib.suppress(*IREE_ERRORS):  # The first error says more.
                self.device.wait_for_others()  # Earlier calls may still be reading its weights.
            del context  # CUDA frees memory only while the device is in use, so not in a traceback.
            raise caught or (allocator and allocator.take_error()) or error from None
        loans = [*allocator.hand_over(), *context.held] if allocator else ()
        if self._reuses_contexts:
            self._idle.append(context)  # One that failed is dropped.
        return outputs, loans

    # As the interpreter ends, this module's globals may be gone before its sessions are.
    def __del__(
        self,
        getpid: Any = os.getpid,
        keep: Any = ctypes.pythonapi.Py_IncRef,
        box: Any = ctypes.py_object,
        is_ending: Any = sys.is_finalizing,
    ) -> None:
        if self._process != getpid() or is_ending():
            # Freeing it would wait for the parent's threads or a driver, or take memory from the
            # workers of an interrupted call.
            keep(box(self.__dict__))
        elif self._idle and not self._on_cpu:
            with self.device.in_use():
                self.device.wait_for_others()  # Its kernels may still be queued.
                self._idle.clear()
                self.device.trim()


class Engine:
    def __init__(
        self,
        archive: Archive,
        weights: np.ndarray | None,
        threads: int | None = None,
        device: str | None = None,
        parameters: Parameters | None = None,
        level: LevelCode | None = None,
    ) -> None:
        """`weights` is the weights file's content. `parameters` may take its place."""
        target = archive.metadata.target
        threads = int(threads) if isinstance(threads, np.integer) else threads
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MOST_THREADS):
            raise KilnError(
                f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}."
            )
        kind, _, number = str(device or target).partition(":")
        if kind != target or not (number.isdecimal() or not number) or (number and kind == "cpu"):
            raise KilnError(
                f"a module for {target} cannot run on the device '{device}'. Use '{target}'."
            )
        self.archive, self.weights, self.threads, self.device = archive, weights, threads, device
        self.on_cpu, self.thread_count = target == "cpu", thread_count(threads)
        self._number = int(number) if number else None
        self.uri = _uri_of(target, self._number)
        self.level = level or best_level(archive)
        self.parameters = parameters or self._own_parameters()
        self.memory = [self.level.image, *([self.parameters.memory] if self.parameters else [])]
        self.mapped = weights if isinstance(weights, weights_file.MappedFile) else None
        # An absolute path that the compile was given. The module itself must not hold one.
        self.weights_destination: str | None = None
        is_shared = self.level.description.prepared >= caching_allocator.LEAST_WORTH_SHARING
        self.prepared: dict[tuple[int, int], np.ndarray] | None = {} if is_shared else None
        self._sessions: dict[tuple[int, int, bool], Session] = {}
        # The calls that agreed with eager, for a library to repeat. They are never saved.
        self.verified_calls: list[tuple[str, list[np.ndarray]]] = []

    def _own_parameters(self) -> Parameters | None:
        if self.weights is not None:
            return Parameters(self.weights, weights_file.entries(self.weights))
        first = levels_of(self.archive)[0]
        return Parameters(first.image, first.embedded_weights) if self.level.number else None

    def renewed(self) -> "Engine":
        """Returns an engine that chooses its level again, since the archive has gained some."""
        other = Engine(self.archive, self.weights, self.threads, self.device)
        other.weights_destination = self.weights_destination
        other.verified_calls = self.verified_calls
        return other

    def check_weights(self) -> None:
        """Raises if a mapped weights file has changed: it shows whatever is written to it later."""
        if self.mapped is not None:
            self.mapped.check_unchanged()

    def threads_for(self, work: int) -> int:
        return self.thread_count if self.on_cpu and work >= _LEAST_THREADED_WORK else 1

    def is_large(self, memory: int, threads: int) -> bool:
        """Returns whether a call allocates through the caching allocator."""
        most = (
            caching_allocator.MOST_POOLED_BY_IREE
            if threads > 1
            else caching_allocator.MOST_REUSED_BY_MALLOC
        )
        return self.prepared is not None or (self.on_cpu and memory >= most)

    def session(self, threads: int = 1, is_large: bool = False) -> Session:
        key = (os.getpid(), threads, is_large)
        if key not in self._sessions:
            check_host(self.archive, "the module")
            self._sessions.setdefault(key, Session(self, self._open(threads), is_large))
        return self._sessions[key]

    def device_name(self) -> str | None:
        return None if self.on_cpu else self.session().device.name

    def _open(self, threads: int) -> Device:
        metadata = self.archive.metadata
        if self.on_cpu:
            return open_cpu(threads)
        return open_for(metadata.target, metadata.hardware["arch"], self._number)


def _uri_of(target: str, number: int | None) -> str:
    # Without a number, IREE would choose a CUDA device by the process's MPI rank.
    return target if number is None and target != "cuda" else f"{target}://{number or 0}"


def open_for(target: str, arch: str, number: int | None = None) -> Device:
    """Opens a GPU, if it can run the code for this architecture."""
    device = open_gpu(_uri_of(target, number), _DEVICES.get(target, Device))
    if isinstance(device, CudaDevice) and arch.endswith("a") and arch != f"{device.arch}a":
        raise UnavailableError(
            f"the module is for {arch} alone, and this {device.name} is {device.arch}. "
            f"Compile it with --arch {device.arch}."
        )
    vulkan.require_arch(arch, number or 0)
    return device


def failure(error: Exception) -> BaseException:
    if "KeyboardInterrupt" in str(error):  # It came as IREE was entering one of our functions.
        return KeyboardInterrupt()
    if reasons := str(error).split(ABORTED)[1:-1]:
        return KilnError(f"{reasons[0]}.")
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return KilnError("there is not enough memory for this call. Use smaller inputs.")
    if "UNSUPPORTED_PTX_VERSION" in str(error):
        return KilnError("NVIDIA's driver is too old for this module's --arch. Upgrade the driver.")
    return KilnError(f"the call failed: {reason_of(error)}.")
