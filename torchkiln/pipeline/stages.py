"""Running a stage: its progress, its time limit and its IR dump."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.dialect import new_context
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Pass

Listener = Callable[[str], None]  # Told the name of each stage as it starts.


class _OutOfTime(BaseException):
    """Not an Exception, so that no library swallows it."""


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


class Stages:
    def __init__(self, options: Options, listener: Listener | None = None) -> None:
        self.options, self._listener = options, listener
        self._program: Program | None = None
        self._dumps = 0

    def announce(self, name: str) -> None:
        if self._listener:
            self._listener(name)

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self.announce(name)
        limit = self.options.time_limit
        try:
            with _limited(limit):
                yield
        except _OutOfTime:
            raise KilnError(
                f"the stage '{name}' ran past the limit of {limit:g} s. Raise it with --time-limit."
            ) from None
        except MemoryError:
            raise KilnError(f"the stage '{name}' ran out of memory.") from None
        self._dump(name)

    @contextlib.contextmanager
    def new_program(self) -> Iterator[Program]:
        self._program = Program(ir.Module.create(ir.Location.unknown(new_context())))
        try:
            with self._program.active():
                yield self._program
        finally:
            self._program = None

    def run(self, passes: Iterable[Pass]) -> None:
        assert self._program
        for step in passes:
            step.run(self._program)

    def _dump(self, name: str) -> None:
        folder = self.options.dump_ir
        if folder is None or self._program is None:
            return
        self._dumps += 1
        text = self._program.module.operation.get_asm(
            large_elements_limit=64,
            large_resource_limit=0,
            enable_debug_info=True,
            use_local_scope=True,
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._dumps}-{name}.mlir").write_text(text, encoding="utf-8")
        except OSError as error:
            raise KilnError(f"cannot write IR to {folder}: {error.strerror}.") from None
