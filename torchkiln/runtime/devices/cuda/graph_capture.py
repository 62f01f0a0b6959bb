"""Capturing what IREE asks of the driver during a call, as a CUDA graph."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_uint
from typing import Any

from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.cuda.driver import Command, Word
from torchkiln.runtime.devices.cuda.interception import (
    FREE,
    LAUNCH,
    LOCK_PAGES,
    PARAMETERS,
    UPLOAD,
    Interceptor,
)

_MOST_TASKS = 20_000


class KernelNode(ctypes.Structure):
    _fields_ = (("function", Word), ("sizes", c_uint * 7), ("arguments", Word), ("extra", Word))


class Recording:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.is_whole = True
        self._graph: Word | None = None  # Of the kernels since the last command.
        self._last, self._tasks = Word(), 0

    def add(self, function: str, arguments: tuple[Any, ...]) -> None:
        self._tasks += 1
        # These are for memory that the call itself takes and gives back.
        self.is_whole &= function not in (LOCK_PAGES, FREE) and self._tasks <= _MOST_TASKS
        if not self.is_whole:
            return
        if function == LAUNCH:
            return self._add_kernel(*arguments)
        self.end_graph()
        typed = [type(x) for type, x in zip(PARAMETERS[function], arguments[:-1])]
        if function == UPLOAD:
            function, typed[1] = f"{UPLOAD}_v2", ctypes.string_at(*arguments[1:3])
        self.commands.append((function, tuple(typed)))

    def _add_kernel(self, function: int, *rest: Any) -> None:
        *sizes, _stream, arguments, extra = rest
        after = (None, Word(0)) if self._graph is None else (ctypes.byref(self._last), Word(1))
        self._graph = self._graph or driver.make("cuGraphCreate", 0)
        node = KernelNode(function, tuple(sizes), arguments, extra)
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


@contextlib.contextmanager
def recorded(interceptor: Interceptor) -> Iterator[Recording]:
    """Records the calls that IREE makes in the block."""
    recording = Recording()

    def listen(name: str, function: Callable[..., int], *arguments: Any) -> int:
        status = function(*arguments)
        recording.is_whole &= not status
        _attempt(recording, recording.add, name, arguments)
        return status

    try:
        with interceptor.hooked(listen):
            yield recording
    finally:
        _attempt(recording, recording.end_graph)


def _attempt(recording: Recording, step: Callable[..., None], *arguments: Any) -> None:
    """Records one step if it can. The call goes on even if it cannot be recorded."""
    try:
        step(*arguments)
    except (RuntimeError, MemoryError):
        recording.is_whole = False
