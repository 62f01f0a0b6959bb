"""Arrays that stay on a GPU between calls."""

from typing import Any

import numpy as np

from torchkiln.common.dtypes import DType
from torchkiln.common.errors import KilnError
from torchkiln.common.torch_tensors import capsule_of, is_torch_tensor
from torchkiln.runtime.devices.hal import Device

ALIGNMENT = 64  # What GPU code assumes of an input's address.


class DeviceArray:
    """An array on a module's device. `numpy.asarray` copies it to the host.

    On CUDA it also speaks DLPack, so `torch.from_dlpack` and `cupy.from_dlpack` share its memory.
    """

    def __init__(self, device: Device, view: Any, dtype: DType) -> None:
        self._device, self._view, self._dtype = device, view, dtype
        self._was_exported = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._view.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    @property
    def _is_shareable(self) -> bool:
        return self._device.dlpack is not None and 0 not in self.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceArray cannot reach the host without a copy")
        return np.asarray(self._device.download(view_of(self), self.dtype), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._device.dlpack is None:
            raise KilnError(f"IREE cannot share memory on {self._device.uri}. Use numpy.asarray.")
        return self._device.dlpack

    def __dlpack__(self, *, stream: Any = None) -> Any:
        """Every call has finished by the time that it returns, so `stream` need not wait."""
        self._was_exported = True
        return self._device.to_dlpack(self._view, self._dtype, *self.__dlpack_device__())

    def __repr__(self) -> str:
        return (
            f"<DeviceArray {'x'.join(map(str, self.shape)) or 'scalar'}:{self._dtype} on "
            f"{self._device.uri}>"
        )


def view_of(array: DeviceArray) -> Any:
    """Returns IREE's view of an array, once any writes that another library has queued are done."""
    if array._was_exported:
        array._device.wait_for_others()
    return array._view


def on_device(value: Any, device: Device, dtype: DType) -> DeviceArray | None:
    """Returns `value` without a trip through the host, if it is on this device and of this
    dtype.
    """
    if isinstance(value, DeviceArray):
        return value if (value._device, value._dtype) == (device, dtype) else None
    if not (
        is_torch_tensor(value)
        and device.dlpack
        and value.numel()
        and str(value.dtype) == f"torch.{dtype.numpy.name}"
    ):
        return None
    if (
        value.device.type not in ("cpu", "cuda")
        or tuple(value.__dlpack_device__()) != device.dlpack
    ):
        return None
    tensor = value.detach().resolve_neg().contiguous()
    tensor = tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
    with device.in_use():
        capsule = capsule_of(tensor, waits=device.callers_stream is None)
        return DeviceArray(device, device.from_dlpack(capsule, dtype), dtype)
