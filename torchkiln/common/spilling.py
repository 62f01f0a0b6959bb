"""Keeping a large model's weights in temporary files while it compiles.

Their pages are mapped in as they are read, and `release` lets them all go again. So memory holds
about one layer, however many copies of the weights the passes make.
"""

import ctypes
import functools
import mmap
import sys
import tempfile
import weakref
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError

LEAST_MODEL_BYTES = 512 << 20
_LEAST_ARRAY_BYTES = 1 << 20
_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By address.


@functools.cache
def _function(name: str) -> Any:
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = ctypes.c_ssize_t
    return function


def _libc(name: str, *arguments: int) -> int:
    """Python's own `mmap` would keep a file descriptor open for each array."""
    return _function(name)(*map(ctypes.c_ssize_t, arguments))


def spilled(array: np.ndarray) -> np.ndarray:
    """Returns a copy in a file, if the array is large. Nothing may write to it."""
    if sys.platform == "win32" or array.nbytes < _LEAST_ARRAY_BYTES:
        return array
    is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    rows = np.ascontiguousarray(array.T if is_transposed else array)
    try:
        with tempfile.TemporaryFile() as file:
            file.write(rows.reshape(-1).view(np.uint8).data)
            file.flush()
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = _libc("mmap", 0, rows.nbytes, access, mmap.MAP_SHARED, file.fileno(), 0)
            if address == -1:
                raise OSError(ctypes.get_errno(), "they cannot be mapped")
    except OSError as error:
        raise KilnError(
            f"cannot keep the weights in temporary files: {error.strerror}. Free some space, or "
            "set TMPDIR to another folder."
        ) from None
    memory = _mappings[address] = (ctypes.c_char * rows.nbytes).from_address(address)
    weakref.finalize(memory, _libc, "munmap", address, rows.nbytes).atexit = False
    copy = np.frombuffer(memoryview(memory), rows.dtype).reshape(rows.shape)
    return copy.T if is_transposed else copy


def beside_spilled(array: np.ndarray) -> np.ndarray:
    """Spills an array that was made from weights, if any weights are spilled."""
    if not _mappings:
        return array
    copy = spilled(array)
    release()
    return copy


def release() -> None:
    """Takes the spilled arrays out of this process's memory. Their values stay."""
    for address, memory in list(_mappings.items()):  # Holding one keeps it mapped.
        _libc("madvise", address, len(memory), mmap.MADV_DONTNEED)
