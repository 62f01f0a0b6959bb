"""The driver built from `cuda_standin`, loaded so that IREE takes it for the real one."""

import ctypes
import functools
import json
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "cuda-standin"
HOPPER = "cuda:1"  # The first device is an sm_89.


@functools.cache
def library():
    loaded = ctypes.CDLL(FOLDER / "libcuda.so.1")
    loaded.standin_report.restype = ctypes.c_char_p
    return loaded


def report():
    """Calls, launches and refusals since the last report."""
    return json.loads(library().standin_report())


def launches_of(module, *inputs):
    report()
    module(*inputs)
    return report()["launches"]
