"""Eager PyTorch as the oracle: NumPy arrays in and out, and the model left as it was."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torchkiln.common.torch_tensors import to_array, to_tensor
from torchkiln.frontend.dtypes import DTYPES
from torchkiln.frontend.export import Source, as_traced, quiet_torch
from torchkiln.frontend.graph import tensors_of
from torchkiln.frontend.importer import changed_tensors, stored_tensor

_NARROW = (torch.float16, torch.bfloat16, torch.float32)


class Reference:
    """One entry point. `program` is its functional form, which says what it changes."""

    def __init__(self, source: Source, exported: ExportedProgram, program: ExportedProgram) -> None:
        self.source, self._exported, self.program = source, exported, program
        self._leaves, self._spec = pytree.tree_flatten(source.example)

    @property
    def example(self) -> list[np.ndarray] | None:
        if self.source.example is None:
            return None
        return [to_array(leaf) for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    @property
    def dtypes(self) -> set[str]:
        tensors = (tensor for node in self.program.graph.nodes for tensor in tensors_of(node))
        return {DTYPES[tensor.dtype].name for tensor in tensors if tensor.dtype in DTYPES}

    @property
    def is_quantized(self) -> bool:
        return any(
            "quantized_decomposed.quantize" in str(node.target) for node in self.program.graph.nodes
        )

    @contextlib.contextmanager
    def restoring_state(self) -> Iterator[None]:
        """Undo what calls in this block do to the model's buffers."""
        tensors = [stored_tensor(self.program, name) for name in changed_tensors(self.program)]
        saved = [tensor.clone() for tensor in tensors]
        model = self.source.model
        modules = model.modules() if isinstance(model, torch.nn.Module) else []
        bindings = [(module, dict(module._buffers)) for module in modules]
        try:
            yield
        finally:
            for tensor, values in zip(tensors, saved):
                tensor.copy_(values)
            for module, buffers in bindings:  # `self.total = self.total + x` binds a new tensor.
                module._buffers.update(buffers)

    def run(self, inputs: Sequence[np.ndarray], *, f64: bool = False) -> list[np.ndarray]:
        """The outputs, then the inputs that the call changed."""
        arrays = iter(inputs)
        leaves = [
            to_tensor(np.array(next(arrays))).to(leaf.device).requires_grad_(leaf.requires_grad)
            if isinstance(leaf, torch.Tensor)
            else copy.copy(leaf)
            for leaf in self._leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        # A model that takes gradients itself needs autograd.
        traces_gradients = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        with quiet_torch(), torch.set_grad_enabled(traces_gradients):
            model = self.source.model
            model = self._exported.module() if isinstance(model, ExportedProgram) else model
            with as_traced(model), InDouble() if f64 else contextlib.nullcontext():
                result = model(*args, **kwargs)
        signature = self.program.graph_signature
        by_name = dict(zip(signature.user_inputs, leaves))
        changed = [by_name[name] for name in signature.user_inputs_to_mutate.values()]
        tensors = (x for x in pytree.tree_leaves(result) + changed if isinstance(x, torch.Tensor))
        return [to_array(tensor).copy() for tensor in tensors]


class InDouble(TorchDispatchMode):
    """Runs every op in f64, without a converted copy of the model."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
                return value.double()
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

        if func is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if not func.is_view and not func._schema.is_mutable:
            args, kwargs = pytree.tree_map(widen, (args, kwargs))
        return func(*args, **(kwargs or {}))
