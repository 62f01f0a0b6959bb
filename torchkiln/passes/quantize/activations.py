"""`--quantize int8`: layers multiply uint8 inputs by int8 weights, and sum in int32."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32, I32, U8
from torchkiln.dialect import Conv, Matmul, build
from torchkiln.dialect.scalar import Scalar, accumulator, read
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor, just_after
from torchkiln.passes.quantize import layers, quantizers, storage
from torchkiln.passes.quantize.layers import Layer, QuantizationReport
from torchkiln.passes.quantize.ranges import ChannelRanges
from torchkiln.passes.quantize.weight_rows import column_values, once, with_accumulators

_Rounding = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_MOST_K = 2**31 // (255 * 127)
_LEAST_K = 16
_LEAST_SIDE_BY_ROW = 64  # Rounding a row at run time is a pass of its own over the input.
_MOST_NOISE = 0.05  # That rounding may add to a layer's result, as a share of its deviation.
_LEAST_STEP = 1e-30


def int8_layers(
    report: QuantizationReport, machine: Machine | None, ranges: Sequence[ChannelRanges]
) -> Pass:
    """Returns the pass.

    It runs backwards, so that later readers of a layer's input are already in int8.
    """
    step = Pass("integer-activations", "Compute layers in int8", backwards=True)

    @step.rewrite(Matmul, Conv)
    def rewrite(op: Layer) -> Tensor | None:
        if result := _layer(machine, ranges, op):
            report.record(layers.weight_of(op), "int8")
        return result

    return step


def _layer(machine: Machine | None, ranges: Sequence[ChannelRanges], op: Layer) -> Tensor | None:
    if not layers.has_float_weights(op) or op.accumulator_dtype is not F32:
        return None
    rows, attributes = layers.rows_of(op), op.origin.attributes
    _refuse_if_unfit(op, rows.shape[1])
    has_safe_pairs = machine is not None and machine.dot_product == "pmaddubsw"
    rounded = partial(quantizers.to_int8, taps=layers.taps_of(op), has_safe_pairs=has_safe_pairs)
    if ranges and layers.NUMBER in attributes:
        return _calibrated(op, rows, ranges[int(attributes[layers.NUMBER].value)], rounded)
    if isinstance(op, Conv):
        raise NoMatch("that needs calibration")
    if min(rows.shape) < _LEAST_SIDE_BY_ROW:
        raise NoMatch("without calibration, so small a layer is faster in floats")
    return _by_row(op, rows, rounded)


def _refuse_if_unfit(op: Layer, k_size: int) -> None:
    if k_size > _MOST_K:
        raise NoMatch("its sums could overflow int32")
    if isinstance(op, Matmul) and (op.cancels or layers.is_tied(op)):
        raise NoMatch("it shares its weights with an embedding, or its sum cancels")
    if k_size < _LEAST_K or (isinstance(op, Conv) and op.groups > 1 == op.weight.shape[-2]):
        raise NoMatch("a depthwise or shallow layer is faster in floats")


def _in_integers(op: Layer, x: Tensor, integers: np.ndarray, epilogue: Scalar) -> Layer:
    return layers.with_operands(op, x, integers).but(epilogue=epilogue)


def _by_row(op: Matmul, rows: np.ndarray, rounded: _Rounding) -> Tensor:
    integers, scales = once("int8", rows, lambda: rounded(rows))
    sums = (integers.sum(1, np.int64) * scales).astype(np.float32)
    memo = current_program().rewriter.memo
    if (key := ("by row", op.lhs)) not in memo:
        value = read(op.lhs).to(F32)
        low = value.reduce("min")
        size = ((value.reduce("max") - low) * (1 / 255)).max(_LEAST_STEP)
        steps = ((value - low) * (1 / size)).round_within(0, 255).to(U8)
        with just_after(op.lhs):
            axes = [op.lhs.rank - 1]
            memo[key] = build.compute_all(op.lhs.shape, [steps], [size, low], axes, "quantize")
    x, sizes, lows = memo[key]
    scale_of, sum_of = (column_values(op, values) for values in (scales, sums))

    def total(part: int) -> Scalar:
        products = accumulator(I32, part).to(F32) * scale_of(part)
        return products.apply("fma", read(sizes), read(lows) * sum_of(part))

    return _in_integers(op, x, integers, with_accumulators(op.epilogue, total)).emit()


def _calibrated(op: Layer, rows: np.ndarray, seen: ChannelRanges, rounded: _Rounding) -> Tensor:
    if not seen.is_known:
        raise NoMatch("calibration gave it only zeros, or values that are not finite")
    x, steps = layers.input_of(op), seen.steps

    def spread(values: np.ndarray) -> np.ndarray:
        """Repeats a value for each channel into one for each weight."""
        groups = op.groups if isinstance(op, Conv) else 1
        by_output = values.reshape(groups, -1).repeat(len(rows) // groups if groups > 1 else 1, 0)
        return np.tile(by_output, rows.shape[1] // by_output.shape[1]).astype(np.float32)

    sizes, variances = spread(steps.sizes), spread(seen.variances)
    scaled = rows * sizes
    integers, scales = rounded(scaled)
    errors = integers * scales[:, None] - scaled
    noise = (scaled**2 / 12 + errors**2 * (variances / sizes**2)).sum(dtype=np.float64)
    signal = (rows.astype(np.float32) ** 2 * variances).sum(dtype=np.float64)
    # A single row shows no variance.
    signal = signal or ((rows * spread(seen.means)) ** 2).sum(dtype=np.float64)
    if noise > _MOST_NOISE**2 * signal:
        raise NoMatch(f"rounding would change its result by {math.sqrt(noise / signal):.0%}")
    # The zero point's share of the sum, and what the weights' errors add on average.
    shifts = steps.zero * integers.sum(1, np.int64) * scales.astype(np.float64)
    shifts += (errors * (spread(seen.means) / sizes)).sum(1)
    scale_of, shift_of = (column_values(op, y.astype(np.float32)) for y in (scales, -shifts))
    epilogue = with_accumulators(
        op.epilogue, lambda part: accumulator(I32, part).to(F32) * scale_of(part) + shift_of(part)
    )
    narrow = storage.in_8_bits(x, steps)
    restored = storage.for_later_readers(x, narrow, steps, op)
    new = _in_integers(op, narrow, integers, restored(epilogue))
    return (new.but(fill=steps.zero) if isinstance(new, Conv) else new).emit()
