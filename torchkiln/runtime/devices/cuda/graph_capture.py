"""Capturing what IREE asks of the driver during a call, as a CUDA graph."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_uint
from typing import Any

from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.cuda.alias import Slots, address_of
from torchkiln.runtime.devices.cuda.driver import Command, Word

_MOST_TASKS = 20_000
_LAUNCH, _UPLOAD, _LOCK_PAGES = "cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemHostRegister"
_PARAMETERS: dict[str, list[Any]] = {
    _LAUNCH: [Word, *[c_uint] * 7, Word, Word, Word],
    _UPLOAD: [Word] * 4,
    "cuMemcpyAsync": [Word] * 4,
    "cuMemsetD8Async": [Word, ctypes.c_uint8, Word, Word],
    "cuMemsetD16Async": [Word, ctypes.c_uint16, Word, Word],
    "cuMemsetD32Async": [Word, c_uint, Word, Word],
    _LOCK_PAGES: [Word, Word, c_uint],
}


class _KernelNode(ctypes.Structure):
    _fields_ = (("function", Word), ("sizes", c_uint * 7), ("arguments", Word), ("extra", Word))


class Recording:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.is_whole = True
        self._graph: Word | None = None  # Of the kernels since the last command.
        self._last, self._tasks = Word(), 0

    def add(self, function: str, arguments: tuple[Any, ...]) -> None:
        self._tasks += 1
        # Locked pages are memory that the call itself takes and gives back.
        self.is_whole &= function != _LOCK_PAGES and self._tasks <= _MOST_TASKS
        if not self.is_whole:
            return
        if function == _LAUNCH:
            return self._add_kernel(*arguments)
        self.end_graph()
        typed = [type(x) for type, x in zip(_PARAMETERS[function], arguments[:-1])]
        if function == _UPLOAD:
            function, typed[1] = f"{_UPLOAD}_v2", ctypes.string_at(*arguments[1:3])
        self.commands.append((function, tuple(typed)))

    def _add_kernel(self, function: int, *rest: Any) -> None:
        *sizes, _stream, arguments, extra = rest
        after = (None, Word(0)) if self._graph is None else (ctypes.byref(self._last), Word(1))
        self._graph = self._graph or driver.make("cuGraphCreate", 0)
        node = _KernelNode(function, tuple(sizes), arguments, extra)
        self._last = driver.make("cuGraphAddKernelNode", self._graph, *after, ctypes.byref(node))

    def end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is None:
            return
        try:
            ready = driver.make("cuGraphInstantiateWithFlags", graph, Word(0))
            weakref.finalize(self, driver.library().cuGraphExecDestroy, ready).atexit = False
            self.commands.append(("cuGraphLaunch", (ready,)))
        finally:
            driver.call("cuGraphDestroy", graph)


class Recorder:
    """Records one IREE driver's calls, which pass through Python only while something is
    recorded.
    """

    def __init__(self, slots: Slots) -> None:
        self._recording: Recording | None = None
        self._swaps = []
        for name, parameters in _PARAMETERS.items():
            type, own = ctypes.CFUNCTYPE(ctypes.c_int, *parameters), slots[name].value
            listener = type(functools.partial(self._listen, name, type(own or 0)))
            self._swaps.append((slots[name], own, listener))

    def _listen(self, name: str, function: Callable[..., int], *arguments: Any) -> int:
        status = function(*arguments)
        if recording := self._recording:
            recording.is_whole &= not status
            _attempt(recording, recording.add, name, arguments)
        return status

    @contextlib.contextmanager
    def recording(self) -> Iterator[Recording]:
        """Records the block's calls. Nothing else may use the device meanwhile."""
        self._recording = recording = Recording()
        try:
            for slot, _, listener in self._swaps:
                slot.value = address_of(listener)
            yield recording
        finally:
            for slot, own, _ in self._swaps:
                slot.value = own
            self._recording = None
            _attempt(recording, recording.end_graph)


def _attempt(recording: Recording, step: Callable[..., None], *arguments: Any) -> None:
    """Records one step if it can. The call goes on even if it cannot be recorded."""
    try:
        step(*arguments)
    except (RuntimeError, MemoryError):
        recording.is_whole = False
