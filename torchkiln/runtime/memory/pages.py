"""Memory for weights. It starts in small pages, and moves to huge ones once the module is in use.

Huge pages make calls a few percent faster. But a virtual machine may have handed its free ones back
to its host, and then filling them takes several times as long as the rest of a load.
"""

import ctypes
import mmap
import sys
import threading
import weakref

import numpy as np

from torchkiln.runtime.memory.buffers import address_of

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_DELAY_SECONDS = 1


def for_weights(size: int) -> np.ndarray:
    """Allocates zeros, on a page boundary."""
    memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    if sys.platform == "linux" and size >= 2 * _HUGE_PAGE:
        later = threading.Timer(_DELAY_SECONDS, _collapse, [weakref.ref(memory)])
        later.daemon = True
        later.start()
    return np.frombuffer(memory, np.uint8, size)


def _collapse(reference: "weakref.ref[mmap.mmap]") -> None:
    """Moves memory to huge pages, one at a time, since a call's page faults wait for it.

    Linux before 6.1 refuses.
    """
    if (memory := reference()) is None:
        return
    start, advise = address_of(np.frombuffer(memory, np.uint8)), ctypes.CDLL(None).madvise
    for page in range(start + -start % _HUGE_PAGE, start + len(memory) - _HUGE_PAGE, _HUGE_PAGE):
        advise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
