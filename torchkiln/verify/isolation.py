"""Calling a function in a forked child, where a crash or a hang does no harm."""

import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

import torch

from torchkiln.frontend.compat.quiet import quiet_torch

_Result = TypeVar("_Result")


class Lost(Exception):
    """The child gave no result."""


def in_child(function: Callable[[], _Result], seconds: float) -> _Result:
    if not hasattr(os, "fork"):
        raise Lost
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        with quiet_torch():  # Python warns of a fork beside other threads.
            if not (child := os.fork()):
                _serve(function, writer)
        try:
            writer.close()
            if not reader.poll(seconds):
                raise Lost
            return reader.recv()
        except EOFError:
            raise Lost from None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(function: Callable[[], object], writer: Connection) -> NoReturn:
    try:
        import resource

        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        torch.set_num_threads(1)  # The parent's workers do not exist here.
        writer.send(function())
    finally:
        os._exit(0)
