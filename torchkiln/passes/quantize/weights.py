"""8-bit weights that widen in registers: a quarter of the memory traffic, with no calibration."""

from functools import partial

import numpy as np

from torchkiln.dialect import Conv, Map, Matmul
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import (
    INDEX,
    LOOKUP,
    READ,
    Scalar,
    accumulator,
    lookup,
    substitute,
    tensors_in,
    walk,
)
from torchkiln.ir.constants import array_of, constant
from torchkiln.ir.program import keeps_floats
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize import layers
from torchkiln.passes.quantize.layers import QuantizationReport
from torchkiln.passes.quantize.quantizers import to_int8
from torchkiln.passes.quantize.weight_rows import column_values, once, with_accumulators

_LEAST_TABLE = 1 << 15  # A smaller one saves little, and may hold angles or biases.


def int8_weights(report: QuantizationReport) -> Pass:
    step = Pass("quantize-weights", "Store weights as int8, with a scale for each output or row")
    step.rewrite(Matmul, Conv)(partial(_layer, report))
    step.rewrite(Map)(partial(_embedding, report))
    return step


def _layer(report: QuantizationReport, op: Matmul | Conv) -> Tensor | None:
    if not layers.has_float_weights(op) or (isinstance(op, Matmul) and op.cancels):
        return None
    rows, weight = layers.rows_of(op), layers.weight_of(op)
    integers, scales = once("int8", rows, lambda: to_int8(rows, layers.taps_of(op)))
    scale_of, wide = column_values(op, scales), op.accumulator_dtype
    epilogue = with_accumulators(op.epilogue, lambda i: accumulator(wide, i) * scale_of(i).to(wide))
    report.record(weight, "int8-weights")
    return layers.with_operands(op, layers.input_of(op), integers).but(epilogue=epilogue).emit()


def _is_embedding(table: Tensor) -> bool:
    """Returns whether it is a large constant, and all that uses it looks up whole rows."""
    array = array_of(table)
    if array is None or array.ndim < 2 or array.size < _LEAST_TABLE or not table.dtype.is_float:
        return False
    readers = [as_kind(reader, Map) for reader in table.readers]
    uses = [x for op in readers if op for x in walk(op.body) if x.op in (READ, LOOKUP)]
    by_rows = (x.op == LOOKUP and x.operands[-1].op == INDEX for x in uses if x.detail == table)
    return all(readers) and all(by_rows) and bool(np.isfinite(array).all())


def _embedding(report: QuantizationReport, op: Map) -> list[Tensor] | None:
    tables = [x for x in tensors_in(op.body, LOOKUP) if _is_embedding(x)]
    if not tables or keeps_floats(op.origin):
        return None

    unrounded: dict[Scalar, Scalar] = {}

    def change(node: Scalar) -> Scalar | None:
        if node.op == "arith.extf" and node.operands[0] in unrounded:  # From a 16-bit table.
            return unrounded[node.operands[0]].to(node.dtype)
        rows = array_of(node.detail) if node.op == LOOKUP and node.detail in tables else None
        if rows is None:
            return None
        integers, scales = map(constant, once("int8", rows, lambda: to_int8(rows)))
        scale = lookup(scales, node.operands[:-1])
        value = lookup(integers, node.operands).to(scale.dtype) * scale
        unrounded[rounded := value.to(node.dtype)] = value
        return rounded

    for table in tables:
        report.record(table, "int8-weights")
    return op.but(body=substitute(op.body, change)).emit_all()
