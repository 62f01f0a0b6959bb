"""Inputs that the model changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError
from torchkiln.common.signature import Signature
from torchkiln.common.torch_tensors import is_torch_tensor, to_array, to_tensor

_MOST_OVERLAP_WORK: Any = 10_000  # Deciding exactly can take exponential time.


def _overlap(first: Any, second: Any) -> bool:
    tensors = [x for x in (first, second) if is_torch_tensor(x)]
    if any(x.device.type != "cpu" for x in tensors):
        storages = {x.untyped_storage().data_ptr() for x in tensors}
        return len(tensors) == 2 and len(storages) == 1 and first.numel() > 0
    arrays = [to_array(x) if is_torch_tensor(x) else x for x in (first, second)]
    try:
        is_array = all(isinstance(x, np.ndarray) for x in arrays)
        return is_array and np.shares_memory(arrays[0], arrays[1], _MOST_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def require_own_memory(signature: Signature, values: Sequence[Any], position: int) -> None:
    value, name = values[position], signature.inputs[position].name
    if not (is_torch_tensor(value) or (isinstance(value, np.ndarray) and value.flags.writeable)):
        raise KilnError(f"the model changes input '{name}', so it must be a writable array.")
    strides = value.stride() if is_torch_tensor(value) else value.strides
    if 0 not in value.shape and any(
        size > 1 and not step for size, step in zip(value.shape, strides)
    ):
        raise KilnError(f"the model changes input '{name}', so it cannot be a broadcast. Copy it.")
    for other, spec in enumerate(signature.inputs):
        if other != position and _overlap(value, values[other]):
            raise KilnError(
                f"the model changes input '{name}', which shares memory with input "
                f"'{spec.name}'. Pass a copy."
            )


def write_back(signature: Signature, values: Sequence[Any], results: Sequence[Any]) -> None:
    """All of them, or none if a new value does not fit the dtype that its input came in."""
    pairs = [(values[i], new) for i, new in zip(signature.changed_inputs, results)]
    for position, (value, new) in zip(signature.changed_inputs, pairs):
        dtype = to_array(value.new_empty(0)).dtype if is_torch_tensor(value) else value.dtype
        if dtype != new.dtype:
            spec = signature.inputs[position]
            with np.errstate(all="ignore"):
                narrow = (wide := np.asarray(new)).astype(dtype)
            if (narrow != wide if dtype.kind in "iu" else np.isinf(narrow) != np.isinf(wide)).any():
                raise KilnError(
                    f"the model changes input '{spec.name}' to values that do not fit in {dtype}. "
                    f"Pass it as {spec.dtype}."
                )
    for value, new in pairs:
        if is_torch_tensor(value):
            value.detach().copy_(to_tensor(new))
        else:
            np.copyto(value, np.asarray(new), casting="unsafe")
