"""Timing each kernel of a call by the card's own clock."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.cuda.driver import Word
from torchkiln.runtime.devices.cuda.graph_capture import KernelNode
from torchkiln.runtime.devices.cuda.interception import LAUNCH

_UNKNOWN_ERROR = 999


def has_kernel_names() -> bool:
    return hasattr(driver.library(), "cuFuncGetName")  # From CUDA 12.3 on.


class KernelTimer:
    """A hook that launches each kernel between two events, all in one graph.

    Events that were queued by themselves would also time the host, whenever the card is ahead.
    """

    def __init__(self, context: driver.Context) -> None:
        self.durations: list[tuple[str, float]] = []  # A kernel's name, and seconds.
        self._context = context

    def __call__(self, name: str, function: Callable[..., int], *arguments: Any) -> int:
        if name != LAUNCH:
            return function(*arguments)
        try:
            with self._context, contextlib.ExitStack() as owned:
                self._time(owned, *arguments)
        except RuntimeError:
            return _UNKNOWN_ERROR
        return 0

    def _time(self, owned: contextlib.ExitStack, kernel: int, *rest: Any) -> None:
        def new(maker: str, destroyer: str, *arguments: object) -> Word:
            owned.callback(driver.call, destroyer, handle := driver.make(maker, *arguments))
            return handle

        *sizes, stream, arguments, extra = rest
        start, end = (new("cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(2))
        graph, node = (
            new("cuGraphCreate", "cuGraphDestroy", 0),
            KernelNode(kernel, tuple(sizes), arguments, extra),
        )
        last = driver.make("cuGraphAddEventRecordNode", graph, None, Word(0), start)
        last = driver.make(
            "cuGraphAddKernelNode", graph, ctypes.byref(last), Word(1), ctypes.byref(node)
        )
        driver.make("cuGraphAddEventRecordNode", graph, ctypes.byref(last), Word(1), end)
        ready = new("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, Word(0))
        driver.call("cuGraphLaunch", ready, Word(stream))
        driver.call("cuStreamSynchronize", Word(stream))
        driver.call(
            "cuEventElapsedTime", ctypes.byref(milliseconds := ctypes.c_float()), start, end
        )
        name = ctypes.string_at(driver.make("cuFuncGetName", Word(kernel))).decode()
        self.durations.append((name, milliseconds.value / 1e3))
