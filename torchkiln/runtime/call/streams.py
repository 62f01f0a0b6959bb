"""Calls with CUDA tensors, which go on torch's current stream and return at once, as its ops do."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torchkiln.common.errors import KilnError
from torchkiln.runtime.devices.cuda.device import CudaDevice
from torchkiln.runtime.engine import Engine
from torchkiln.runtime.memory.device_array import DeviceArray, view_of


@contextlib.contextmanager
def on_current_stream(
    engine: Engine, tensors: Sequence[Any], values: Sequence[Any]
) -> Iterator[bool]:
    """Queues the block's work on torch's stream, if the first of the call's tensors is on its card.

    Yields whether it does. A `DeviceArray` promises finished work, so a call with one still waits.
    """
    may_queue = tensors and tensors[0].is_cuda and DeviceArray not in map(type, values)
    device = engine.session().device if may_queue and not engine.on_cpu else None
    if not (
        isinstance(device, CudaDevice)
        and device.interceptor
        and tuple(tensors[0].__dlpack_device__()) == device.dlpack
    ):
        yield False
        return
    cuda = sys.modules["torch"].cuda
    if cuda.is_current_stream_capturing():
        raise KilnError(
            "a module cannot be captured in a CUDA graph, since it reuses its buffers. "
            "Call it outside the capture: it replays graphs of its own."
        )
    with device.on_stream(cuda.current_stream(tensors[0].device).cuda_stream):
        yield True


def in_torchs_memory(result: Any, like: Any) -> Any:
    """Copies a result into a tensor from torch's allocator, so that our buffer is free at once."""
    if not isinstance(result, DeviceArray):
        return result
    dtype = getattr(sys.modules["torch"], result.dtype.name)
    tensor, device = like.new_empty(result.shape, dtype=dtype), result._device
    assert isinstance(device, CudaDevice)
    device.copy_out(view_of(result), tensor.data_ptr())
    return tensor
