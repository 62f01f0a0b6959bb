"""`--precision`: f32 layers on 16-bit or TF32 operands. Sums, epilogues and results stay in f32."""

from typing import Literal

import numpy as np

from torchkiln.common.dtypes import F16, F32, I32, DType
from torchkiln.dialect import Attention, Conv, Matmul, Op, build, producer
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import read, select
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.program import current_program, keeps_floats
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor, just_after

# Tensor cores gain nothing below this, and such a matmul often makes rotary angles from positions.
_LEAST_K = 16
_LEAST_F16 = 2.0**-17  # Below it, f16 has fewer than 8 bits.

# What to round: the weights, also the inputs of the dot products with them, or every operand.
Scope = Literal["weights", "products", "operands"]


def _underflows(weight: np.ndarray, *, may_have_dead: bool) -> bool:
    """Returns whether a whole output's weights are so small that f16 keeps few of their bits.

    In a convolution, a few such outputs are dead channels, which batch norm has scaled away.
    """
    peaks = np.maximum(weight.max(0), -weight.min(0))
    lost = np.count_nonzero((peaks > 0) & (peaks < _LEAST_F16))
    return bool(lost > (len(peaks) // 4 if may_have_dead else 0))


def _weight(tensor: Tensor, dtype: DType) -> Tensor:
    def rounded(array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            narrow = array.astype(dtype.numpy)
        if np.isinf(narrow).sum() > np.isinf(array).sum():
            raise NoMatch(f"its weight is too large for {dtype}")
        columns = array.reshape(-1, array.shape[-1]) if array.size else np.zeros((1, 1))
        if dtype is F16 and _underflows(columns, may_have_dead=array.ndim > 2):
            raise NoMatch(f"its weight is too small for {dtype}")
        return narrow

    if tensor.dtype is not F32 or array_of(tensor) is None:
        return tensor
    return derive(("round", dtype), [tensor], rounded)


def _operand(tensor: Tensor, dtype: DType) -> Tensor:
    """Converts a tensor once, where it is made, so the conversion can fuse into its producer."""
    if tensor.dtype is not F32 or array_of(tensor) is not None:
        return _weight(tensor, dtype)
    if view := producer(tensor, View):
        narrow = _operand(view.input, dtype)
        return view.but(input=narrow, types=(view.type.with_dtype(dtype),)).emit()
    memo = current_program().rewriter.memo
    if tensor not in memo:
        with just_after(tensor):
            memo[tensor] = build.convert(tensor, dtype)
    return memo[tensor]


def to_16_bits(dtype: DType, scope: Scope) -> Pass:
    step = Pass("narrow-operands", "Give matmuls, convolutions and attention 16-bit operands")

    def narrowed(op: Matmul | Conv | Attention, *names: str) -> Tensor | None:
        """Gives a layer 16-bit operands.

        The weight comes first: if it is refused, nothing is converted.
        """
        if getattr(op, names[-1]).dtype is not F32 or keeps_floats(op.origin):
            return None
        weight = getattr(op, names[0])
        is_deep = array_of(weight) is not None and weight.shape[-2] >= _LEAST_K
        only_weights = scope == "weights" or (scope == "products" and not is_deep)
        convert = _weight if only_weights else _operand
        changes = {
            name: convert(getattr(op, name), dtype) for name in names[: 1 if only_weights else None]
        }
        is_changed = any(new != getattr(op, name) for name, new in changes.items())
        return op.but(**changes).emit() if is_changed else None

    @step.rewrite(Matmul)
    def matmul(op: Matmul) -> Tensor | None:
        if op.lhs.dtype is F32 and op.cancels:
            raise NoMatch("its result is a small difference of large numbers")
        if op.lhs.dtype is F32 and op.lhs.shape[-1] in range(_LEAST_K):
            raise NoMatch(f"it sums fewer than {_LEAST_K} products")
        return narrowed(op, "rhs", "lhs")

    @step.rewrite(Conv)
    def convolution(op: Conv) -> Tensor | None:
        return narrowed(op, "weight", "input")

    @step.rewrite(Attention)
    def attention(op: Attention) -> Tensor | None:
        if scope != "operands":
            return None
        if op.query.dtype is F32 and op.query.shape[-2] == 1:
            raise NoMatch("converting the keys for one query would cost more than it saves")
        return narrowed(op, "key", "value", "query")

    return step


def suits_tf32(op: Op) -> bool:
    is_delicate = isinstance(op, Matmul) and (op.cancels or op.lhs.shape[-1] in range(_LEAST_K))
    is_layer = isinstance(op, Attention | Conv | Matmul)
    return is_layer and not is_delicate and not keeps_floats(op.origin)


def _in_tf32(tensor: Tensor) -> Tensor:
    if tensor.dtype is not F32:
        return tensor
    rounded = ((read(tensor).bitcast(I32) + 0x1000) & ~0x1FFF).bitcast(F32)
    return build.compute(tensor.shape, select(read(tensor).is_nan(), read(tensor), rounded))


AS_TF32 = Pass("tf32-operands", "Round operands as CUDA's TF32 kernels do, to check them on a CPU")


@AS_TF32.rewrite(Attention, Conv, Matmul)
def as_tf32(op: Attention | Conv | Matmul) -> Tensor | None:
    operands = {x: value for x in op.FIELDS if isinstance(value := getattr(op, x), Tensor)}
    if not suits_tf32(op) or all(x.dtype is not F32 for x in operands.values()):
        return None
    return op.but(**{name: _in_tf32(x) for name, x in operands.items()}).emit()
