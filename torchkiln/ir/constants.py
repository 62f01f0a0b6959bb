"""Constant tensors: small ones are literals in the IR, and the rest are named weights."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from torch_mlir import ir

from torchkiln.common.dtypes import BF16, BOOL, dtype_of
from torchkiln.common.spilling import beside_spilled
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.program import current_program
from torchkiln.ir.tensor import Tensor, TensorType

WEIGHT = "kiln.weight"
LITERAL = "torch.vtensor.literal"
_LITERAL_LIMIT = 64


def type_of_array(array: np.ndarray) -> TensorType:
    return TensorType(tuple(array.shape), dtype_of(array))


def constant(array: np.ndarray) -> Tensor:
    """Returns a tensor that holds `array`. A large array is not copied."""
    type = type_of_array(array)
    # MLIR cannot hand back bf16 or bool elements as a buffer.
    if 0 < array.size <= _LITERAL_LIMIT and type.dtype not in (BF16, BOOL):
        spelled = ir.RankedTensorType.get(array.shape, parse_type(type.dtype.torch_mlir))
        elements = ir.DenseElementsAttr.get(np.ascontiguousarray(array), type=spelled)
        return Tensor(value_of(LITERAL, [], type.torch, value=elements))
    return Tensor(value_of(WEIGHT, [], type.torch, key=current_program().weights.add(array)))


def weight_name(tensor: Tensor) -> str | None:
    op = tensor.op
    return op.attributes["key"].value if op is not None and op.name == WEIGHT else None


def array_of(tensor: Tensor) -> np.ndarray | None:
    """Returns the tensor's values, if they are known at compile time. Never write to them."""
    if name := weight_name(tensor):
        return current_program().weights.arrays.get(name)
    if tensor.op is None or tensor.op.name != LITERAL or tensor.dtype in (BF16, BOOL):
        return None
    elements = tensor.op.attributes["value"]
    if not isinstance(elements, ir.DenseElementsAttr):
        return None
    return np.array(elements).astype(tensor.dtype.numpy).reshape(elements.type.shape)


def derive(recipe: Hashable, sources: Sequence[Tensor], make: Callable[..., np.ndarray]) -> Tensor:
    """Returns a constant made from other constants.

    The same recipe on the same weights is stored once.
    """
    names = tuple(map(weight_name, sources))
    memo = current_program().rewriter.memo if all(names) else {}
    if (recipe, names) not in memo:
        memo[recipe, names] = beside_spilled(make(*map(array_of, sources)))
    return constant(memo[recipe, names])


def uniform_value(tensor: Tensor, limit: int = 1 << 20) -> float | None:
    """Returns the number that fills a constant, if one does."""
    array = array_of(tensor)
    if array is None or not 0 < array.size <= limit:
        return None
    first = array.flat[0].item()
    if array.size > 1 and (array.flat[-1] != first or not (array == first).all()):
        return None
    mixed_zeros = first == 0 and np.signbit(array).any() != (math.copysign(1, first) < 0)
    return None if mixed_zeros else first
