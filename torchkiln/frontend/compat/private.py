"""The private names of PyTorch that we use. One that has moved fails here, on import."""

import torch._higher_order_ops  # Registers cond, while_loop, scan and map.
import torch.ao.quantization.fx._decomposed
from torch import _functionalize_has_data_mutation as has_data_mutation
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchRuntimeError
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext, compile_context, detect_fake_mode
from torch._guards import tracing as tracing_context
from torch._library.fake_impl import FakeImplCtx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.autograd.grad_mode import (
    _unsafe_preserve_version_counter as unsafe_preserve_version_counter,
)
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export.dynamic_shapes import _combine_args as combine_args
from torch.export.dynamic_shapes import _tree_map_with_path as tree_map_with_path
from torch.export.exported_program import (
    _override_composite_implicit_decomp as override_composite_implicit_decomp,
)
from torch.export.exported_program import (
    _split_decomp_table_to_cia_and_python_decomp as split_decomp_table_to_cia_and_python_decomp,
)
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module as use_lazy_graph_module
from torch.fx.experimental import _config as shape_config
from torch.fx.node import _side_effectful_functions as side_effectful_functions
from torch.fx.passes.shape_prop import _extract_tensor_metadata as extract_tensor_metadata
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import SequenceKey, TreeSpec
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "BatchNorm",
    "DataDependentOutputException",
    "DispatchKey",
    "DynamicOutputShapeException",
    "FakeImplCtx",
    "FakeTensor",
    "FunctionalTensorMode",
    "HigherOrderOperator",
    "LazyGraphModule",
    "OpOverload",
    "OpOverloadPacket",
    "SequenceKey",
    "TorchDispatchMode",
    "TorchRuntimeError",
    "TreeSpec",
    "UnsupportedOperatorException",
    "ValueRanges",
    "aot_autograd",
    "bound_sympy",
    "combine_args",
    "compile_context",
    "compile_lock",
    "decomposition_table",
    "detect_fake_mode",
    "disable_current_modes",
    "dispatch_functionalize",
    "enable_python_dispatcher",
    "extract_tensor_metadata",
    "has_data_mutation",
    "ignore_backend_decomps",
    "int_oo",
    "make_boxed_func",
    "override_composite_implicit_decomp",
    "pytree",
    "runs_without_wrappers",
    "shape_config",
    "side_effectful_functions",
    "split_decomp_table_to_cia_and_python_decomp",
    "tracing_context",
    "tree_map_with_path",
    "unchanged_weights",
    "unsafe_preserve_version_counter",
    "use_lazy_graph_module",
]


def unchanged_weights() -> set[int]:
    """Returns which inputs of AOTAutograd's current graph are weights that it does not write."""
    metadata = TracingContext.get().fw_metadata
    return set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)


def runs_without_wrappers() -> bool:
    """Returns whether AOTAutograd has nothing to do around each call of its current graph."""
    metadata = TracingContext.get().fw_metadata
    tensors = [*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta]
    return (
        all(type(x) is PlainTensorMeta for x in tensors)
        and all(
            x.output_type is OutputType.non_alias and not (x.requires_grad or x.dynamic_dims)
            for x in metadata.output_info
        )
        and not any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
        and not (metadata.tokens or torch._C._is_any_autocast_enabled())
        and metadata.grad_enabled_mutation is None
        and not torch.is_grad_enabled()
    )
