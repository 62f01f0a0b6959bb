"""Building TOSA ops on builtin tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from torchkiln.common.dtypes import BOOL, BY_MLIR, I8, I32, I64, DType, dtype_of
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.constants import array_of
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Shape, static
from torchkiln.ir.tensor import Tensor, TensorType, defining_op, from_builtin, to_builtin


def narrowed(dtype: DType) -> DType:
    return I32 if dtype is I64 else BY_MLIR[dtype.mlir]


def sizes_of(shape: Shape) -> tuple[int, ...]:
    if (sizes := static(shape)) is None:
        raise NoMatch("TOSA output needs static shapes")
    return sizes


@dataclass(frozen=True, eq=False)
class Value:
    ssa: ir.Value
    array: np.ndarray | None = None  # If it is a constant.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ssa.type.shape)

    @property
    def dtype(self) -> DType:
        return BY_MLIR[str(self.ssa.type.element_type)]


def op(
    name: str, operands: Sequence[Value], shape: Sequence[int], dtype: DType, /, **attributes: Any
) -> Value:
    type = TensorType(tuple(shape), narrowed(dtype)).builtin
    return Value(value_of(f"tosa.{name}", [x.ssa for x in operands], type, **attributes))


def const(array: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(array)
    dtype = narrowed(dtype or dtype_of(array))
    array = array.clip(*I32.limits) if array.dtype == np.int64 else array
    held = np.ascontiguousarray(array.astype(dtype.numpy))
    type = TensorType(array.shape, dtype).builtin
    bits = held if dtype is BOOL else held.view(f"i{dtype.bytes}")
    values = ir.DenseElementsAttr.get(bits, type=type)
    return Value(op("const", [], array.shape, dtype, values=values).ssa, held.reshape(array.shape))


def shape_constant(sizes: Sequence[int]) -> Value:
    listed = f"[{', '.join(map(str, sizes))}]" if sizes else ""
    values = ir.Attribute.parse(f"dense<{listed}> : tensor<{len(sizes)}xindex>")
    return Value(
        value_of("tosa.const_shape", [], parse_type(f"!tosa.shape<{len(sizes)}>"), values=values)
    )


def i32(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(parse_type("i32"), number)


def fetch(tensor: Tensor) -> Value:
    if (array := array_of(tensor)) is not None:
        return const(array)
    sizes_of(tensor.shape)
    bridge = defining_op(tensor.value)
    if bridge is None or bridge.name != "torch_c.from_builtin_tensor":
        return cast(Value(to_builtin(tensor)), tensor.dtype)
    held = bridge.operands[0]
    return Value(held.owner.operands[0] if tensor.dtype is I64 else held)  # From before it widened.


def deliver(value: Value, type: TensorType) -> Tensor:
    ssa = reshape(value, sizes_of(type.shape)).ssa
    return from_builtin(
        value_of("tosa.cast", [ssa], type.builtin) if type.dtype is I64 else ssa, type
    )


def cast(x: Value, dtype: DType) -> Value:
    if x.array is not None and not x.dtype.is_float and x.dtype is not narrowed(dtype):
        return const(x.array, dtype)
    return x if x.dtype is narrowed(dtype) else op("cast", [x], x.shape, dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if x.shape == tuple(shape):
        return x
    if x.array is not None:
        return const(x.array.reshape(shape))
    return op("reshape", [x, shape_constant(shape)], shape, x.dtype)


def transpose(x: Value, order: Sequence[int]) -> Value:
    return op(
        "transpose",
        [x],
        [x.shape[axis] for axis in order],
        x.dtype,
        perms=ir.DenseI32ArrayAttr.get(list(order)),
    )


def window(x: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
    return (
        x
        if x.shape == tuple(shape)
        else op("slice", [x, shape_constant(starts), shape_constant(shape)], shape, x.dtype)
    )


def pad(x: Value, amounts: Sequence[tuple[int, int]], fill: float = 0) -> Value:
    flat = [amount for pair in amounts for amount in pair]
    shape = [size + sum(pair) for size, pair in zip(x.shape, amounts)]
    return (
        op("pad", [x, shape_constant(flat), const([fill], x.dtype)], shape, x.dtype)
        if any(flat)
        else x
    )


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    counts = [new // old for new, old in zip(shape, x.shape)]
    return x if x.shape == tuple(shape) else op("tile", [x, shape_constant(counts)], shape, x.dtype)


# Positions are worked out now, since the floating-point profile has little integer arithmetic.
_ON_INTEGERS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "intdiv": lambda x, y: np.sign(x) * np.sign(y) * (abs(x) // np.maximum(abs(y), 1)),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "equal": np.equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "select": np.where,
    **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
}


def elementwise(
    name: str, *operands: Value, dtype: DType | None = None, **attributes: Any
) -> Value:
    if name in _ON_INTEGERS and all(x.array is not None and not x.dtype.is_float for x in operands):
        return const(_ON_INTEGERS[name](*(x.array for x in operands)), dtype or operands[-1].dtype)
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    ranked = [reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape) for x in operands]
    shift = [const([0], I8)] if name == "mul" else []
    return op(name, ranked + shift, shape, dtype or operands[-1].dtype, **attributes)
