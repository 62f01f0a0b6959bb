"""`--quantize int4-weights`. A layer's input is rounded to int8 as it runs, also by blocks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from torchkiln.analysis.views import readers_through_views
from torchkiln.common.dtypes import F32, I8
from torchkiln.dialect import BlockMatmul, Matmul, build
from torchkiln.dialect.scalar import read
from torchkiln.ir.constants import constant
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize import layers
from torchkiln.passes.quantize.fitted_weights import FittedWeights, find
from torchkiln.passes.quantize.layers import QuantizationReport
from torchkiln.passes.quantize.quantizers import to_int4
from torchkiln.passes.quantize.weight_rows import once

LEAST_OUTPUTS = 64
_LEAST_SCALE = 1e-30


def _by_blocks(x: Tensor, count: int, channel_scales: Sequence[np.ndarray]) -> list[Tensor]:
    """Rounds to int8 by blocks. Returns the integers, and each block's scale and sum."""
    blocks = build.reshape(x, (*x.shape[:-1], count, BlockMatmul.BLOCK))
    value = read(blocks).to(F32)
    for scales in channel_scales:
        value = value * read(constant(scales.reshape(count, -1)))
    scale = (abs(value).reduce("max") * (1 / 127)).max(_LEAST_SCALE)
    steps = (value * (1 / scale)).round_within(-127, 127)
    reduced = [scale, steps.reduce("sum") * -8]
    integers, *others = build.compute_all(
        blocks.shape, [steps.to(I8)], reduced, [x.rank], "quantize"
    )
    return [build.reshape(integers, x.shape), *(build.reshape(y, y.shape[:-1]) for y in others)]


def int4_layers(report: QuantizationReport, fitted: Sequence[FittedWeights]) -> Pass:
    step = Pass(
        "int4-weights", "Store each linear's weights in 4 bits, with a scale for each block"
    )
    step.rewrite(Matmul)(partial(_linear, report, fitted))
    return step


def _linear(
    report: QuantizationReport, fitted: Sequence[FittedWeights], op: Matmul
) -> Tensor | None:
    if not layers.has_float_weights(op) or op.accumulator_dtype is not F32:
        return None
    if layers.is_tied(op) or any(x.name == "func.return" for x in readers_through_views(op.result)):
        raise NoMatch("it is an output head, where an error counts the most")
    rows = layers.rows_of(op)
    if len(rows) < LEAST_OUTPUTS:
        raise NoMatch("so narrow a layer saves little, and may choose among experts")
    count, rest = divmod(rows.shape[1], BlockMatmul.BLOCK)
    if rest or op.cancels:
        raise NoMatch(f"its depth is no multiple of {BlockMatmul.BLOCK}, or its sum cancels")
    int4, scales, *channel_scales = once("int4", rows, lambda: find(fitted, rows) or to_int4(rows))
    report.record(op.rhs, "int4-weights", is_fitted=bool(channel_scales))
    integers, steps, sums = _by_blocks(op.lhs, count, channel_scales)
    return BlockMatmul(
        lhs=integers,
        lhs_scales=steps,
        lhs_sums=sums,
        rhs=constant(int4),
        rhs_scales=constant(scales),
        parts=op.parts,
        epilogue=op.epilogue,
        types=op.types,
    ).emit()
