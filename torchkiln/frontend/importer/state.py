"""The first values of a module's state, and state that has more rows than the traced model's."""

import numpy as np
import torch
from torch.fx import Node

from torchkiln.common.torch_tensors import to_array
from torchkiln.runtime.memory.buffers import bytes_of

_UPDATES = (torch.ops.aten.clone.default, torch.ops.aten.index_copy.default)


def first_value(tensor: torch.Tensor, rows: int | None) -> np.ndarray:
    """Zeros are left to the system, which backs them with memory only once they are written."""
    array = to_array(tensor)
    if rows is None and bytes_of(array).any():
        return array.copy()
    return np.zeros((rows, *array.shape[1:]) if rows else array.shape, array.dtype)


def set_rows(placeholder: Node, rows: int) -> None:
    """Changes the size of a buffer's first axis, and of the results of the ops that update it."""
    pending, old = [placeholder], placeholder.meta["val"]
    while pending and old.size(0) != rows:
        node = pending.pop()
        node.meta["val"] = old.new_empty((rows, *old.shape[1:]))
        node.meta.pop("tensor_meta", None)  # torch-mlir would prefer it.
        pending += [x for x in node.users if x.target in _UPDATES and x.args[0] is node]
