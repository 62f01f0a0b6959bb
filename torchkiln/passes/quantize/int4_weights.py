"""`--quantize int4-weights`. A layer's input is rounded to int8 as it runs, also by blocks."""

from functools import partial

from torchkiln.analysis.views import readers_through_views
from torchkiln.common.dtypes import F32, I8
from torchkiln.dialect import BlockMatmul, Matmul, build
from torchkiln.dialect.scalar import read
from torchkiln.ir.constants import constant
from torchkiln.ir.rewrite import NoMatch, Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize import layers
from torchkiln.passes.quantize.layers import QuantizationReport
from torchkiln.passes.quantize.quantizers import to_int4
from torchkiln.passes.quantize.weight_rows import once

_LEAST_OUTPUTS = 64
_LEAST_SCALE = 1e-30


def _by_blocks(x: Tensor, count: int) -> list[Tensor]:
    """Rounds to int8 by blocks. Returns the integers, and each block's scale and sum."""
    blocks = build.reshape(x, (*x.shape[:-1], count, BlockMatmul.BLOCK))
    value = read(blocks).to(F32)
    scale = (abs(value).reduce("max") * (1 / 127)).max(_LEAST_SCALE)
    steps = (value * (1 / scale)).round_within(-127, 127)
    reduced = [scale, steps.reduce("sum") * -8]
    integers, *others = build.compute_all(
        blocks.shape, [steps.to(I8)], reduced, [x.rank], "quantize"
    )
    return [build.reshape(integers, x.shape), *(build.reshape(y, y.shape[:-1]) for y in others)]


def int4_layers(report: QuantizationReport) -> Pass:
    step = Pass(
        "int4-weights", "Store each linear's weights in 4 bits, with a scale for each block"
    )
    step.rewrite(Matmul)(partial(_linear, report))
    return step


def _linear(report: QuantizationReport, op: Matmul) -> Tensor | None:
    if not layers.has_float_weights(op) or op.accumulator_dtype is not F32:
        return None
    if layers.is_tied(op) or any(x.name == "func.return" for x in readers_through_views(op.result)):
        raise NoMatch("it is an output head, where an error counts the most")
    rows = layers.rows_of(op)
    if len(rows) < _LEAST_OUTPUTS:
        raise NoMatch("so narrow a layer saves little, and may choose among experts")
    count, rest = divmod(rows.shape[1], BlockMatmul.BLOCK)
    if rest or op.cancels:
        raise NoMatch(f"its depth is no multiple of {BlockMatmul.BLOCK}, or its sum cancels")
    int4, scales = map(constant, once("int4", rows, lambda: to_int4(rows)))
    report.record(op.rhs, "int4-weights")
    integers, steps, sums = _by_blocks(op.lhs, count)
    return BlockMatmul(
        lhs=integers,
        lhs_scales=steps,
        lhs_sums=sums,
        rhs=int4,
        rhs_scales=scales,
        parts=op.parts,
        epilogue=op.epilogue,
        types=op.types,
    ).emit()
