"""Calls in a worker process, which is replaced if it dies or hangs."""

import contextlib
import multiprocessing
import warnings

import torch


class Lost(Exception):
    """The argument is "hung" or "crashed"."""


def _serve(connection):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            connection.send(function(*arguments))


class Worker:
    def __init__(self, seconds):
        self._seconds, self._process = seconds, None

    def call(self, function, *arguments):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._ours, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._ours.send((function, arguments))
        try:
            if self._ours.poll(self._seconds):
                return self._ours.recv()
            cause = "hung"
        except EOFError:
            cause = "crashed"
        self.close()
        raise Lost(cause)

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process = None
