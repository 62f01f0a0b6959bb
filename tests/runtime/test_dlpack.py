"""CUDA's way in and out, on the one device here that speaks DLPack too."""

import pytest
import torch

from torchkiln.common.dtypes import BF16, BOOL, F32, U8
from torchkiln.runtime.devices.hal import Device
from torchkiln.runtime.memory.device_array import on_device


@pytest.mark.parametrize(
    ("dtype", "ours"),
    [(torch.float32, F32), (torch.uint8, U8), (torch.bool, BOOL), (torch.bfloat16, BF16)],
)
def test_a_tensor_goes_in_and_out_without_a_copy(dtype, ours, monkeypatch):
    # It refuses a tensor that is on another card than torch's current one.
    monkeypatch.delattr(torch.Tensor, "__dlpack__")
    device = Device("local-sync")
    device.dlpack = (1, 0)
    tensor = torch.arange(6).reshape(2, 3).to(dtype)
    back = torch.from_dlpack(on_device(tensor, device, ours))
    assert (back.data_ptr(), back.dtype) == (tensor.data_ptr(), dtype)
    assert torch.equal(torch.from_dlpack(on_device(tensor.T[1:], device, ours)), tensor.T[1:])
    assert on_device(tensor.double(), device, ours) is None
