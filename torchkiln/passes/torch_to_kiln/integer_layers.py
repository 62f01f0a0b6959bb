"""Convolutions and linears of dequantized operands, computed on the 8-bit integers themselves.

Σ(x - zx)(w - zw) = Σxw - zx·Σw - zw·Σ(x - zx). The op computes Σxw in int32, and its epilogue the
rest, the bias, and the product of the scales.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchkiln.common.dtypes import F32, I8, I32, U8
from torchkiln.dialect import build
from torchkiln.dialect.scalar import Scalar, accumulator, read
from torchkiln.ir.builder import create
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor, record_shapes
from torchkiln.ir.torch_ops import called
from torchkiln.passes.torch_to_kiln.arguments import element
from torchkiln.passes.torch_to_kiln.quantization import PER_TENSOR, Quantized, known
from torchkiln.passes.torch_to_kiln.windows import channels_first, convolution_op

PASS = Pass("integer-layers", "Compute quantized convolutions and linears in int8")
KEEP_NARROW = Pass("keep-8-bit", "Pool and rearrange quantized tensors before dequantizing them")

_INT32_LIMIT = 2**31


@KEEP_NARROW.rewrite(
    *(
        f"aten.{name}"
        for name in ["max_pool1d", "max_pool2d", "max_pool3d", "pixel_shuffle", "pixel_unshuffle"]
    ),
    *(f"aten.{name}" for name in ["view", "_unsafe_view", "permute", "clone"]),
)
def before_dequantizing(result: Tensor, x: Tensor, *_: Any) -> Tensor | None:
    if not (call := called(x, *PER_TENSOR)):
        return None

    def again(op: Any, first: Tensor, dtype: Any) -> Tensor:
        attributes = {"name": op.attributes["name"]} if op.name == "torch.operator" else {}
        copy = create(
            op.name,
            [first.value, *list(op.operands)[1:]],
            [result.type.with_dtype(dtype).torch],
            **attributes,
        )
        record_shapes(copy, [result.shape])
        return Tensor(copy.result)

    return again(x.op, again(result.op, call[0], call[0].dtype), result.dtype)


def _bias_values(bias: Tensor | None) -> np.ndarray | None:
    """Returns the bias as floats, whatever scale it was quantized at."""
    if bias is None:
        return np.zeros(())
    if (source := Quantized.behind(bias)) and (arrays := source.arrays()):
        return (arrays[0].astype(np.float64) - arrays[2]) * arrays[1]
    array = array_of(bias)
    return None if array is None else array.astype(np.float64)


def _vector(values: np.ndarray, dtype: Any) -> Scalar:
    return read(constant(values.astype(dtype.numpy)))


class _IntegerLayer:
    """The arithmetic that convolutions and linears share. Outputs are the weight's axis 0."""

    def __init__(
        self, result: Tensor, x: Quantized, weight: Quantized, bias: Tensor | None
    ) -> None:
        arrays = weight.arrays()
        if arrays is None or weight.axis not in (None, 0) or x.axis is not None:
            raise NoMatch("it needs a per-tensor input, and a constant weight quantized by output")
        if not {x.values.dtype, weight.values.dtype} <= {I8, U8}:
            raise NoMatch("its operands are not 8-bit")
        values, scale, zero = arrays
        self.depth, outputs = math.prod(values.shape[1:]), len(values)
        if self.depth * 255 * 255 >= _INT32_LIMIT:
            raise NoMatch("its sums could overflow int32")
        shift = 128 if weight.values.dtype is U8 else 0
        self.weight = (values.astype(np.int16) - shift).astype(np.int8) if shift else values
        self.scales, self.zeros = (
            np.broadcast_to(v.reshape(-1), outputs) for v in (scale, zero.astype(np.int64) - shift)
        )
        self.result, self.x, self.bias = result, x, bias

    def epilogue(self, input_sums: Callable[[], Scalar]) -> Scalar:
        x, total = self.x, accumulator(I32)
        if self.zeros.any():
            total -= input_sums() * _vector(self.zeros, I32)
        sums = self.weight.reshape(len(self.weight), -1).sum(1, np.int64) - self.depth * self.zeros
        scale, zero, bias = known(x.scale), known(x.zero), _bias_values(self.bias)
        if scale is None or zero is None:
            total -= element(x.zero, I32) * _vector(sums, I32)
            value = total.to(F32) * (element(x.scale, F32) * _vector(self.scales, F32))
        else:
            step = float(scale) * self.scales.astype(np.float64)
            whole = np.rint(bias / step) if bias is not None else np.inf
            # A bias that int32 cannot hold beside the sum is added as a float.
            if np.all(np.abs(whole) < _INT32_LIMIT - self.depth * 255 * 255):
                total += _vector(np.asarray(whole).astype(np.int64) - int(zero) * sums, I32)
                return (total.to(F32) * _vector(step, F32)).to(self.result.dtype)
            value = (total + _vector(-int(zero) * sums, I32)).to(F32) * _vector(step, F32)
        return (value if self.bias is None else value + read(self.bias).to(F32)).to(
            self.result.dtype
        )


@PASS.rewrite("aten.linear")
def linear(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    source, weights = Quantized.behind(x), Quantized.behind(weight)
    if not source or not weights or weight.rank != 2:
        return None
    layer, rows = (
        _IntegerLayer(result, source, weights, bias),
        build.with_rank(source.values, max(x.rank, 2)),
    )

    def row_sums() -> Scalar:
        return read(
            build.compute_all(
                rows.shape, [], [read(rows).to(I32).reduce("sum")], [rows.rank - 1], "sum"
            )[0]
        )

    epilogue = layer.epilogue(row_sums)
    return build.reshape(
        build.matmul(rows, constant(layer.weight.T), lambda _: epilogue), result.shape
    )


@PASS.rewrite("aten.convolution")
def convolution(
    result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor | None:
    source, weights = Quantized.behind(x), Quantized.behind(weight)
    if not source or not weights:
        return None
    transposed, zero = geometry[3], known(source.zero)
    if transposed or zero is None:
        raise NoMatch("it is transposed, or its zero point is chosen at run time")
    layer = _IntegerLayer(result, source, weights, bias)
    op = convolution_op(result, source.values, constant(layer.weight), None, *geometry).but(
        fill=int(zero)
    )

    def window_sums() -> Scalar:
        outputs = 1 if op.groups == 1 else len(layer.weight)
        ones = constant(np.ones((*layer.weight.shape[2:], layer.weight.shape[1], outputs), np.int8))
        type = op.type.with_shape((*op.type.shape[:-1], outputs))
        return read(op.but(weight=ones, types=(type,)).finishing_with(accumulator(I32)).emit())

    return channels_first(op.finishing_with(layer.epilogue(window_sums)).emit(), result)
