"""Keeping Python's objects away from IREE's CPU workers.

A worker drops a call's references after the call has returned, so it may be the last to hold the
code or the weights. Were they Python's, it would free the weights without the GIL, and take the GIL
for the code, which aborts a process that is ending. So IREE gets bare addresses, in wrappers that
are never freed, and the memory belongs to the contexts, which no worker holds.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from iree._runtime.libs import _runtime as rt

from torchkiln.runtime.call.signals import returning
from torchkiln.runtime.devices.hal import keep_forever


def _borrowed(memory: np.ndarray) -> memoryview:
    return np.asarray(SimpleNamespace(__array_interface__=memory.__array_interface__)).data


def module_over(instance: rt.VmInstance, image: np.ndarray) -> rt.VmModule:
    keep_forever(module := rt.VmModule.wrap_buffer(instance, _borrowed(image)))
    return module


def file_over(weights: np.ndarray) -> rt.FileHandle:
    keep_forever(file := rt.FileHandle.wrap_memory(_borrowed(weights)))
    return file


def owner_of(memory: Sequence[np.ndarray]) -> rt.VmModule:
    """Returns a module that, first among a context's, keeps `memory` until the others have shut
    down.
    """
    return rt.PyModuleInterface("owner", returning(memory)).create()
