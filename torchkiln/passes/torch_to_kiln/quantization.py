"""PT2E's quantize and dequantize ops as formulas, which fuse like any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BY_TORCH_CODE, F32, I32, U8
from torchkiln.dialect import build
from torchkiln.dialect.scalar import read
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor, results_of
from torchkiln.ir.torch_ops import called
from torchkiln.passes.torch_to_kiln.arguments import Argument, element, store
from torchkiln.passes.torch_to_kiln.reductions import Over

PASS = Pass("convert-quantization", "Turn quantize, dequantize and choose_qparams into kiln.map")


def _names(*names: str) -> list[str]:
    return [f"quantized_decomposed.{name}" for name in names]


PER_TENSOR = _names("dequantize_per_tensor", "dequantize_per_tensor.tensor")
PER_CHANNEL = _names("dequantize_per_channel")


@dataclass(frozen=True)
class Quantized:
    """`(values - zero) * scale`. The last two are numbers, or tensors that broadcast."""

    values: Tensor
    scale: Argument
    zero: Argument
    axis: int | None = None

    @staticmethod
    def behind(tensor: Any) -> "Quantized | None":
        if call := called(tensor, *PER_TENSOR):
            return Quantized(call[0], _scalar(call[1]), _scalar(call[2]))
        if call := called(tensor, *PER_CHANNEL):
            values, scales, zeros, axis = call[:4]
            axis %= values.rank
            zero = 0 if zeros is None else build.along(zeros, axis, values.rank)
            return Quantized(values, build.along(scales, axis, values.rank), zero, axis)
        return None

    def arrays(self) -> Sequence[np.ndarray] | None:
        """Returns the values, scale and zero, if all are constants."""
        arrays = [known(part) for part in (self.values, self.scale, self.zero)]
        return None if any(array is None for array in arrays) else arrays  # type: ignore[return-value]


def known(argument: Argument) -> np.ndarray | None:
    return array_of(argument) if isinstance(argument, Tensor) else np.asarray(argument)


def _scalar(argument: Argument) -> Argument:
    return build.reshape(argument, ()) if isinstance(argument, Tensor) else argument


def _narrow(scale: Argument) -> Argument:
    """Scales come as f64, which GPUs may lack."""
    array = known(scale) if isinstance(scale, Tensor) else None
    return scale if array is None else constant(array.astype(np.float32))


@PASS.rewrite(*PER_TENSOR, *PER_CHANNEL)
def dequantize(result: Tensor, *_: Any) -> Tensor:
    source = Quantized.behind(result)
    assert source
    if arrays := source.arrays():
        values, scale, zero = arrays
        return constant(
            np.asarray((values.astype(np.int64) - zero) * scale).astype(result.dtype.numpy)
        )
    steps = read(source.values).to(I32) - element(source.zero, I32)
    return store(result, steps.to(F32) * element(_narrow(source.scale), F32), "dequantize")


def _quantize(
    result: Tensor, x: Tensor, scale: Argument, zero: Argument, low: int, high: int
) -> Tensor:
    inverse = 1 / (scale if isinstance(scale, float) else element(_narrow(scale), F32))
    shift = element(zero, I32)
    bounds = (x - zero if isinstance(zero, int) else (x - shift).to(F32) for x in (low, high))
    return store(result, (read(x).to(F32) * inverse).round_within(*bounds) + shift, "quantize")


@PASS.rewrite(*_names("quantize_per_tensor", "quantize_per_tensor.tensor"))
def quantize(
    result: Tensor, x: Tensor, scale: Argument, zero: Argument, low: int, high: int, _: Any
) -> Tensor:
    return _quantize(result, x, _scalar(scale), _scalar(zero), low, high)


@PASS.rewrite(*_names("quantize_per_channel"))
def quantize_per_channel(
    result: Tensor, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, _: Any
) -> Tensor:
    scales, zeros = (build.along(vector, axis % x.rank, x.rank) for vector in (scales, zeros))
    return _quantize(result, x, scales, zeros, low, high)


def _choose(
    symmetric: bool, first: Tensor, x: Tensor, low: int, high: int, epsilon: float, dtype: int
) -> list[Tensor]:
    # By rows first, so that threads share the work.
    value = read(x).to(F32)
    lows, highs = Over(x, -1).emit("choose_qparams", [], [value.reduce("min"), value.reduce("max")])
    least, most = read(lows).reduce("min").min(0), read(highs).reduce("max").max(0)
    if symmetric:
        scale = ((-least).max(most) / ((high - low) / 2)).max(epsilon)
        zero = scale.like(128 if BY_TORCH_CODE[dtype] is U8 else 0)
    else:
        scale = ((most - least) / (high - low)).max(epsilon)
        zero = (low - (least / scale).apply("roundeven")).max(low).min(high)
    olds = results_of(first.op)
    news = Over(lows, None).emit(
        "choose_qparams", [], [scale.to(olds[0].dtype), zero.to(olds[1].dtype)]
    )
    return [build.reshape(new, old.shape) for new, old in zip(news, olds)]


PASS.rewrite(*_names("choose_qparams.tensor"))(partial(_choose, False))
PASS.rewrite(*_names("choose_qparams_symmetric.tensor"))(partial(_choose, True))
