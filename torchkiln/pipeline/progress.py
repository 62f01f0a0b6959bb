"""Following a compile: which stage it is in, how long each part takes, and the time limit."""

import contextlib
import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torchkiln.common.errors import KilnError

_log = logging.getLogger("torchkiln")


class _OutOfTime(BaseException):
    """Ends a stage at its time limit. It is not an Exception, so that no library swallows it."""


@contextlib.contextmanager
def _limited(seconds: float) -> Iterator[None]:
    thread = ctypes.c_ulong(threading.get_ident())
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
    timer = threading.Timer(
        min(seconds, threading.TIMEOUT_MAX), interrupt, (thread, ctypes.py_object(_OutOfTime))
    )
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of the tools that have run."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


@dataclass
class Timing:
    seconds: float = 0
    cpu_seconds: float = 0
    parts: dict[str, "Timing"] = field(default_factory=dict)


class Progress:
    def __init__(
        self,
        listener: Callable[[str], None] = lambda stage: None,
        detail: Callable[[str], None] = _log.info,
    ) -> None:
        """`listener` is told the name of each stage as it starts, and `detail` how far it is."""
        self.announce, self.detail = listener, detail
        self.total = self._current = Timing()

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        outer, started, cpu_started = self._current, time.monotonic(), _cpu_seconds()
        own = self._current = outer.parts.setdefault(name, Timing())
        try:
            yield
        finally:
            own.seconds += time.monotonic() - started
            own.cpu_seconds += _cpu_seconds() - cpu_started
            self._current = outer

    @contextlib.contextmanager
    def stage(self, name: str, time_limit: float) -> Iterator[None]:
        self.announce(name)
        try:
            with self.timing(name), _limited(time_limit):
                yield
        except _OutOfTime:
            raise KilnError(
                f"the stage '{name}' ran past the limit of {time_limit:g} s. Raise it with "
                "--time-limit."
            ) from None
        except MemoryError:
            raise KilnError(f"the stage '{name}' ran out of memory.") from None
