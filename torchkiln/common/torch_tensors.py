"""Between torch tensors and NumPy arrays, without copies and without importing torch."""

import sys
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BF16, dtype_of


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_array(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16.numpy)
    return tensor.numpy()


def capsule_of(tensor: Any, *, waits: bool) -> Any:
    """Returns a DLPack capsule. To be read on another stream, it `waits` until `tensor` is made."""
    torch = sys.modules["torch"]
    if waits and tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    # `Tensor.__dlpack__` would refuse a tensor that is not on torch's current device.
    return torch.utils.dlpack.to_dlpack(tensor)


def to_tensor(array: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array) if array._is_shareable else to_tensor(np.asarray(array))
    if dtype_of(array) is BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
