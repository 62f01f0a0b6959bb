"""Keeping PyTorch quiet while it traces, and keeping other threads from tracing too."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torchkiln.frontend.compat.private import (
    compile_lock,
)


def one_at_a_time() -> AbstractContextManager[object]:
    """Returns the lock that all compiles share with Dynamo, since both change PyTorch's globals."""
    return compile_lock


class _OwnThread:
    """As a warning filter's pattern, it matches whatever this thread warns of."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _text: str = "") -> bool:
        return threading.get_ident() == self._thread


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any, thread: _OwnThread) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return len(text) if self._thread.match() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Silences this thread, since a failing export logs tracebacks and prints its partial graph."""
    with one_at_a_time(), warnings.catch_warnings():
        own, is_enabled = _OwnThread(), logging.Logger.isEnabledFor
        warnings.filters.insert(0, ("ignore", own, Warning, None, 0))  # type: ignore[attr-defined]
        with (
            contextlib.redirect_stderr(muted := _Muted(sys.stderr, own)),
            mock.patch.object(
                logging.Logger, "isEnabledFor", lambda *x: not own.match() and is_enabled(*x)
            ),
            contextlib.ExitStack() as later,
        ):
            # A handler that is made meanwhile keeps the stream.
            later.callback(setattr, muted, "write", muted._stream.write)
            yield
