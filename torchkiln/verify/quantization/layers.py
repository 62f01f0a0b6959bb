"""Verifying each quantized layer by itself, on the very inputs that it got.

End to end no tight limit can hold: one value that rounds the other way moves all that follows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from torchkiln.common.dtypes import I8, U8, dtype_of
from torchkiln.common.errors import MismatchError
from torchkiln.dialect import BlockMatmul, Conv, Map, Matmul, Op
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import LOOKUP, READ, ROUND, Scalar, contains, substitute, tensors_in
from torchkiln.ir.constants import array_of
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.program import Program, body_of, name_of, ops_in
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize.layers import weight_of
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.runtime.module import Module, entry_of
from torchkiln.verify.instrumentation import Instrumented
from torchkiln.verify.quantization import interpreter
from torchkiln.verify.tolerance import (
    MOST_TIES,
    QUANTIZED_TOLERANCE,
    compare,
    error_of,
    tolerance_for,
)
from torchkiln.verify.traced import Traced

_F32_ERROR = 5e-7  # Of a conversion, or of our erf and tanh.


@dataclass(frozen=True)
class _Layer:
    op: Op  # With a number in place of each tensor, since those do not outlive the build.
    results: list[int]
    line: str | None


def _is_quantized(op: Op) -> bool:
    if isinstance(op, Map):
        tables = tensors_in(op.body, LOOKUP)
        is_rounded = contains(op.body, ROUND) and op.shape in (type.shape for type in op.types)
        is_embedding = any(x.dtype is I8 for x in tables) and op.type.shape == op.shape
        return (is_rounded or is_embedding) and interpreter.knows(op.body)
    is_layer = isinstance(op, Conv | Matmul) and weight_of(op).dtype in (I8, U8)
    return (is_layer or isinstance(op, BlockMatmul)) and interpreter.knows([op.epilogue])  # type: ignore[attr-defined]


class _Layers:
    """The quantized layers of one function."""

    def __init__(self, function: ir.Operation) -> None:
        self._numbers: dict[Tensor, int] = {}
        ops = filter(None, (as_kind(op, Op) for op in ops_in(body_of(function))))
        self.all = [self._detached(op) for op in ops if _is_quantized(op)]
        known = {number: array_of(tensor) for tensor, number in self._numbers.items()}
        self.constants = {number: x for number, x in known.items() if x is not None}
        self.instrumented = [number for number in known if number not in self.constants]

    def hand_over(self) -> list[Tensor]:
        tensors, self._numbers = list(self._numbers), {}
        return [tensors[number] for number in self.instrumented]

    def _detached(self, op: Op) -> _Layer:
        def detach(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._numbers.setdefault(value, len(self._numbers))
            if isinstance(value, Scalar):
                return substitute([value], leaf)[0]
            return tuple(map(detach, value)) if isinstance(value, tuple) else value

        def leaf(node: Scalar) -> Scalar | None:
            return replace(node, detail=detach(node.detail)) if node.op in (READ, LOOKUP) else None

        fields = {name: detach(getattr(op, name)) for name in op.FIELDS}
        line = source_line(op.origin.location)
        return _Layer(op.but(**fields, origin=None), [*map(detach, op.results)], line)


def verify_layers(module: Module, traced: Traced, backend: IreeBackend) -> int:
    """Returns how many ops were compared."""
    found: dict[str, _Layers] = {}

    def choose(_program: Program, function: ir.Operation) -> Sequence[Tensor]:
        return found.setdefault(name_of(function), _Layers(function)).hand_over()

    instrumented, own = Instrumented(traced, backend, choose), module.new_state()
    for name, reference in traced.references.items():
        example, layers = reference.example or [], found[name]
        outputs, seen = instrumented.run(name, [x.copy() for x in example])
        arrays = layers.constants | dict(zip(layers.instrumented, seen))
        for layer in layers.all:
            _compare(layer, arrays)
        for ours, theirs in zip(entry_of(own, name).run([x.copy() for x in example])[0], outputs):
            if dtype_of(ours).is_float and not compare(ours, theirs, QUANTIZED_TOLERANCE).passed:
                raise MismatchError(
                    f"the quantized '{name}' differs from the same layers run one by one. "
                    "Compile it with --portable, or without --quantize."
                )
    return sum(len(layers.all) for layers in found.values())


def _compare(layer: _Layer, arrays: dict[int, np.ndarray]) -> None:
    results = [arrays[number] for number in layer.results]
    if not all(x.size for x in results):
        return
    shape = max((x.shape for x in results), key=math.prod)
    with np.errstate(all="ignore"):
        exact = interpreter.results_of(layer.op, arrays, shape)
    if not all(np.isfinite(x.astype(np.float32)).all() for x in (*exact, *results)):
        return  # Rounding is undefined there, and the comparison with eager sees where they are.
    for position, (ours, wanted) in enumerate(zip(results, exact)):
        wanted = np.broadcast_to(wanted, ours.shape)
        if dtype_of(ours).is_float:
            error, limit = error_of(ours, wanted), tolerance_for([dtype_of(ours).name, "f32"])
            if error > limit:
                # Terms may cancel, as in the GELU of a very negative number, but not errors.
                nudged = interpreter.results_of(layer.op, arrays, shape, _F32_ERROR)[position]
                slack = np.abs(nudged - wanted)
                error = error_of(ours - np.clip(ours - wanted, -slack, slack), wanted)
        elif ours.itemsize == 1:
            gaps = np.abs(ours.astype(int) - wanted.astype(ours.dtype))
            error = math.inf if gaps.max() > 1 else (np.count_nonzero(gaps) - 2) / gaps.size
            limit = MOST_TIES
        else:
            continue  # A sum of steps. The layer that uses it is compared with the steps.
        if error > limit:
            kind = layer.op.NAME.removeprefix("kiln.")
            raise MismatchError(
                f"the quantized {kind}{at_line(layer.line)} differs from its own arithmetic in f64 "
                f"by {error:.2g} (the limit is {limit:g}). Compile it with --portable, or without "
                "--quantize."
            )
