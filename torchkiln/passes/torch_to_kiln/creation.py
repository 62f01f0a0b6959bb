"""Operators that make a tensor from numbers alone."""

from typing import Any

from torchkiln.common.dtypes import F32, F64, I64
from torchkiln.dialect import scalar
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import Computed
from torchkiln.passes.torch_to_kiln.arguments import Argument, Number, element, store

PASS = Pass("convert-creation", "Turn fills and ranges into kiln.map")


@PASS.rewrite("aten.full", "aten.full_like", "aten.fill.Scalar", "aten.fill.Tensor")
def full(result: Tensor, _shape: Any, value: Argument, *_: Any) -> Tensor:
    return store(result, element(value, result.dtype))


@PASS.rewrite("aten.scalar_tensor")
def scalar_tensor(result: Tensor, value: Number, *_: Any) -> Tensor:
    return full(result, (), value)


@PASS.rewrite(
    "aten.empty.memory_format", "aten.empty_strided", "aten.empty_like", "aten.empty_permuted"
)
def empty(result: Tensor, *_: Any) -> Tensor:
    return full(result, (), 0)


@PASS.rewrite("aten.arange.start_step")
def arange(result: Tensor, start: Number, _end: Number, step: Number, *_: Any) -> Tensor:
    def is_whole(number: Number) -> bool:
        return (
            not number.is_float if isinstance(number, Computed) else not isinstance(number, float)
        )

    dtype = I64 if is_whole(start) and is_whole(step) else F64 if result.dtype is F64 else F32
    (position,) = scalar.indices(result.shape)
    return store(result, position.to(dtype) * element(step, dtype) + element(start, dtype))


@PASS.rewrite("prims.iota")
def iota(result: Tensor, length: Number, start: Number, step: Number, *_: Any) -> Tensor:
    return arange(result, start, length, step)
