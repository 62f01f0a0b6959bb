"""The torch dtypes that we support, and the tensors of a graph."""

import torch

from torchkiln.common import dtypes
from torchkiln.common.dtypes import DType

DTYPES: dict[torch.dtype, DType] = {
    torch.bool: dtypes.BOOL,
    torch.uint8: dtypes.U8,
    torch.uint16: dtypes.U16,
    torch.uint32: dtypes.U32,
    torch.uint64: dtypes.U64,
    torch.int8: dtypes.I8,
    torch.int16: dtypes.I16,
    torch.int32: dtypes.I32,
    torch.int64: dtypes.I64,
    torch.float16: dtypes.F16,
    torch.bfloat16: dtypes.BF16,
    torch.float32: dtypes.F32,
    torch.float64: dtypes.F64,
}
TORCH_DTYPES = {dtype: torch_dtype for torch_dtype, dtype in DTYPES.items()}


def graphs_of(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """Returns a graph module together with the bodies of its branches and loops."""
    return [x for x in module.modules() if isinstance(x, torch.fx.GraphModule)]


def all_nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [node for inner in graphs_of(module) for node in inner.graph.nodes]


def tensors_of(node: torch.fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, torch.Tensor)]


def why_unsupported(tensor: torch.Tensor) -> str | None:
    if tensor.layout is not torch.strided:
        return f"{tensor.layout} tensors are not supported; call .to_dense() first"
    if tensor.dtype in DTYPES:
        return None
    remedy = "; pass and return them as torch.view_as_real gives them" * tensor.is_complex()
    return f"{tensor.dtype} tensors are not supported{remedy}"
