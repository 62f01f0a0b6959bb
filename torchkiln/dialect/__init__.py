"""The `kiln` dialect: what is computed, never how."""

from torchkiln.dialect.base import Op, new_context, producer
from torchkiln.dialect.compute import (
    Attention,
    BatchNorm,
    BlockMatmul,
    Conv,
    Distance,
    Fft,
    Fused,
    GroupedMatmul,
    Map,
    Matmul,
    Pool,
    Windowed,
)
from torchkiln.dialect.host import Define, Require
from torchkiln.dialect.movement import (
    Blank,
    Broadcast,
    Check,
    Concat,
    Insert,
    Reshape,
    Scatter,
    Slice,
    Transpose,
)
from torchkiln.dialect.sequential import Order, Recurrent, Scan

__all__ = [
    "Attention",
    "BatchNorm",
    "Blank",
    "BlockMatmul",
    "Broadcast",
    "Check",
    "Concat",
    "Conv",
    "Define",
    "Distance",
    "Fft",
    "Fused",
    "GroupedMatmul",
    "Insert",
    "Map",
    "Matmul",
    "Nms",
    "Op",
    "Order",
    "Pool",
    "Recurrent",
    "Require",
    "Reshape",
    "Scan",
    "Scatter",
    "Slice",
    "Transpose",
    "Windowed",
    "new_context",
    "producer",
]
