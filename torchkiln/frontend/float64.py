"""Running a model in f64, to settle which of two results is the more accurate."""

from typing import Any

import torch

from torchkiln.frontend.compat.private import HigherOrderOperator, TorchDispatchMode, pytree

NARROW = (torch.float16, torch.bfloat16, torch.float32)


class InDouble(TorchDispatchMode):
    """Runs every op in f64, without a converted copy of the model."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keeps Dynamo from giving up on `torch.cond` for the rest of the process."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in NARROW:
                return value.double()
            return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value

        if func is torch.ops.aten._assert_tensor_metadata.default:
            return None
        is_control_flow = isinstance(func, HigherOrderOperator)
        if is_control_flow or not (func.is_view or func._schema.is_mutable):
            args, kwargs = pytree.tree_map(widen, (args, kwargs))
        return func(*args, **(kwargs or {}))
