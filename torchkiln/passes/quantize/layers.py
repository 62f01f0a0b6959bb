"""The layers that can be quantized, and a record of what became of each."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from torch_mlir import ir

from torchkiln.dialect import Conv, Matmul, build
from torchkiln.dialect.base import as_kind
from torchkiln.ir.constants import array_of, constant, weight_name
from torchkiln.ir.program import Program, body_of, current_program, keeps_floats, statements_in
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor

Layer = Conv | Matmul
NUMBER = "kiln.layer"  # An attribute: its place among `numbered`.


def input_of(op: Layer) -> Tensor:
    return op.input if isinstance(op, Conv) else op.lhs


def weight_of(op: Layer) -> Tensor:
    return op.weight if isinstance(op, Conv) else op.rhs


def with_operands(op: Layer, x: Tensor, rows: np.ndarray) -> Layer:
    weight = build.reshape(constant(rows.T), weight_of(op).shape)
    return op.but(input=x, weight=weight) if isinstance(op, Conv) else op.but(lhs=x, rhs=weight)


def has_float_weights(op: Layer) -> bool:
    weight = array_of(weight_of(op))
    if weight is None or not weight.size or not weight_of(op).dtype.is_float:
        return False
    return (isinstance(op, Conv) or weight.ndim == 2) and not keeps_floats(op.origin)


def rows_of(op: Layer) -> np.ndarray:
    """Returns a layer's weights, as a row for each output."""
    weight = array_of(weight_of(op))
    assert weight is not None
    if not np.isfinite(weight).all():
        raise NoMatch("a weight is not finite")
    return weight.reshape(-1, weight.shape[-1]).T


def taps_of(op: Layer) -> int:
    return cast(int, product(weight_of(op).shape[:-2]))


def is_tied(op: Layer) -> bool:
    """Returns whether an embedding has the same weights."""
    weight = array_of(weight_of(op))
    return weight is not None and bool(current_program().weights.name_of(weight.T))


@dataclass
class QuantizationReport:
    """What the quantization passes produce beside the IR."""

    schemes: dict[Hashable, str] = field(default_factory=dict)  # By a layer's float weight.
    fitted: set[Hashable] = field(default_factory=set)  # Those that calibration rounded.
    bytes_before: int = 0
    bytes_after: int = 0

    def as_json(self, scheme: str) -> dict[str, Any]:
        return {
            "scheme": scheme,
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "layers": dict(Counter(self.schemes.values())),
            "fitted_layers": len(self.fitted),
        }

    def record(self, weight: Tensor, scheme: str, *, is_fitted: bool = False) -> None:
        self.schemes[key := weight_name(weight) or object()] = scheme
        self.fitted |= {key} if is_fitted else set()


def _layers_in(function: ir.Operation) -> list[Layer]:
    ops = (as_kind(op, Conv) or as_kind(op, Matmul) for op in statements_in(body_of(function)))
    return [op for op in ops if op and has_float_weights(op)]


def numbered(program: Program) -> list[Layer]:
    """Returns the layers whose inputs calibration records."""
    body = body_of(program.functions[0])
    layers = (op for op in _layers_in(program.functions[0]) if op.origin.block == body)
    return [op for op in layers if isinstance(input_of(op).shape[-1], int)]


def _weight_bytes(program: Program) -> int:
    arrays = program.weights.arrays.values()
    return sum(size for _, size in {(x.__array_interface__["data"], x.nbytes) for x in arrays})


def before(report: QuantizationReport, program: Program) -> None:
    report.bytes_before = _weight_bytes(program)
    for number, op in enumerate(numbered(program)):
        op.origin.attributes[NUMBER] = ir.StringAttr.get(str(number))


def after(report: QuantizationReport, program: Program) -> None:
    report.bytes_after = _weight_bytes(program)
    for op in (op for function in program.functions for op in _layers_in(function)):
        report.record(weight_of(op), "floats")
