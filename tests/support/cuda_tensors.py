"""Tensors that pass for torch's CUDA ones, in the stand-in's memory, and torch's current stream."""

import contextlib
import ctypes
import math
from types import SimpleNamespace
from unittest import mock

import torch

from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.cuda.driver import Context, Word

_DLPACK_CUDA = 2
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_streams = []


class OnCard(torch.Tensor):
    """Reading one on the host sees only the work that something has waited for."""

    is_cuda, device = True, torch.device("cuda:0")

    @staticmethod
    def empty(shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        with Context(0):
            address = driver.make("cuMemAlloc", ctypes.c_size_t(size)).value
        memory = (ctypes.c_char * size).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).view(shape).as_subclass(OnCard)

    @staticmethod
    def queued(value):
        """A tensor whose values a copy on the current stream is yet to bring."""
        tensor = OnCard.empty(value.shape, value.dtype)
        with Context(0):
            ends = (Word(x) for x in (tensor.data_ptr(), value.data_ptr(), value.nbytes))
            driver.call("cuMemcpyHtoDAsync_v2", *ends, _streams[-1])
        return tensor

    def __dlpack_device__(self):
        return _DLPACK_CUDA, 0

    def new_empty(self, shape, dtype):
        return OnCard.empty(shape, dtype)

    def to(self, device):
        assert device == self.device
        return self

    def peek(self):
        return self.as_subclass(torch.Tensor).clone()

    def cpu(self):
        driver.call("cuStreamSynchronize", _streams[-1])
        return self.peek()


def _capsule(tensor, real=torch.utils.dlpack.to_dlpack):
    capsule = real(tensor)
    device = _pointer_in(capsule, b"dltensor") + ctypes.sizeof(Word)
    (ctypes.c_int32 * 2).from_address(device)[:] = _DLPACK_CUDA, 0
    return capsule


@contextlib.contextmanager
def on_new_stream(is_capturing=False):
    with Context(0):
        _streams.append(stream := driver.make("cuStreamCreate", 1))
    patches = {
        "current_stream": lambda _: SimpleNamespace(cuda_stream=stream.value),
        "is_current_stream_capturing": lambda: is_capturing,
    }
    try:
        with (
            mock.patch.multiple(torch.cuda, **patches),
            mock.patch.object(torch.utils.dlpack, "to_dlpack", _capsule),
        ):
            yield
    finally:
        _streams.pop()
