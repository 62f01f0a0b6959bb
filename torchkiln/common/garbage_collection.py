"""Pausing Python's cycle collector, which would otherwise take a fifth of a compile."""

import contextlib
import gc
import threading
from collections.abc import Iterator

# Young garbage still goes. A full collection walks every object of PyTorch and of the model.
_THRESHOLDS = (100_000, 20, 1_000)
_lock = threading.Lock()
_saved: list[tuple[int, int, int]] = []  # One for each compile in progress.


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    with _lock:
        _saved.append(gc.get_threshold())
        gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_saved.pop())
