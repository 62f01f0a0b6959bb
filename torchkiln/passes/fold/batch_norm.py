"""Batch norm folded into the convolution or linear before it, or else made a scale and shift."""

import numpy as np

from torchkiln.dialect import BatchNorm, Conv, Matmul, build, producer
from torchkiln.dialect.scalar import read
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.bias import adding, bias_of

PASS = Pass("fold-batch-norm", "Fold batch norm into the weights of a convolution or linear")
DECOMPOSE = Pass("decompose-batch-norm", "Turn a batch norm that did not fold into kiln.map")


def _scale_and_shift(norm: BatchNorm) -> tuple[np.ndarray, np.ndarray] | None:
    arrays = [array for array in map(array_of, norm.vectors) if array is not None]
    if len(arrays) < len(norm.vectors):
        return None
    mean, variance, weight, bias = (array.astype(np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        scale = weight / np.sqrt(variance + norm.epsilon)
        return scale, bias - mean * scale


@PASS.rewrite(BatchNorm)
def fold(norm: BatchNorm) -> Tensor:
    if (factors := _scale_and_shift(norm)) is None:
        raise NoMatch("its statistics are run-time values")
    layer = producer(norm.input, Conv) or producer(norm.input, Matmul)
    if layer is None:
        raise NoMatch("it does not follow a convolution or a linear")
    name, field = ("convolution", "weight") if isinstance(layer, Conv) else ("linear", "rhs")
    if len(norm.input.readers) > 1:
        raise NoMatch(f"the {name}'s output has a second reader")
    if norm.axis != norm.input.rank - 1:
        raise NoMatch(f"its axis is not the {name}'s output axis")
    weight, bias = array_of(getattr(layer, field)), bias_of(layer)
    if weight is None or bias is None:
        raise NoMatch(f"the {name}'s weight or bias is not a constant")
    scale, shift = factors
    with np.errstate(all="ignore"):
        # A new array: the weight may be shared, and it is the caller's memory.
        folded = np.multiply(
            weight, scale, np.empty_like(weight), casting="unsafe", dtype=np.float64
        )
    if not np.isfinite(folded).all():
        raise NoMatch(f"the folded weight does not fit in {norm.type.dtype}")
    return layer.but(
        epilogue=adding(bias * scale + shift, layer), **{field: constant(folded)}
    ).emit()


@DECOMPOSE.rewrite(BatchNorm)
def decompose(norm: BatchNorm) -> Tensor:
    value, rank = read(norm.input).widened(), norm.input.rank
    if factors := _scale_and_shift(norm):
        vectors = (constant(array.astype(value.dtype.numpy)) for array in factors)
        scale, shift = (read(build.along(vector, norm.axis, rank)) for vector in vectors)
        value = value * scale + shift
    else:
        mean, variance, weight, bias = (
            read(build.along(vector, norm.axis, rank)).to(value.dtype) for vector in norm.vectors
        )
        value = (value - mean) * (weight / (variance + norm.epsilon).apply("sqrt")) + bias
    return build.compute(norm.type.shape, value.to(norm.type.dtype), "batch_norm")
