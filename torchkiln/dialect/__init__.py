"""The `kiln` dialect: what is computed, never how."""

from torchkiln.dialect.base import Op, new_context, producer
from torchkiln.dialect.compute import (
    Attention,
    BatchNorm,
    BlockMatmul,
    Conv,
    Distance,
    Fused,
    Map,
    Matmul,
    Pool,
    Windowed,
)
from torchkiln.dialect.movement import (
    Blank,
    Broadcast,
    Check,
    Concat,
    Insert,
    Prefix,
    Reshape,
    Scatter,
    Slice,
    Transpose,
)

__all__ = [
    "Attention",
    "BatchNorm",
    "Blank",
    "BlockMatmul",
    "Broadcast",
    "Check",
    "Concat",
    "Conv",
    "Distance",
    "Fused",
    "Insert",
    "Map",
    "Matmul",
    "Op",
    "Pool",
    "Prefix",
    "Reshape",
    "Scatter",
    "Slice",
    "Transpose",
    "Windowed",
    "new_context",
    "producer",
]
