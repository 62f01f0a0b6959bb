"""Converting between formulas and the MLIR regions that hold them."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch_mlir import ir

from torchkiln.common.dtypes import BOOL, BY_MLIR
from torchkiln.dialect.scalar import (
    ACCUMULATOR,
    CONSTANT,
    INDEX,
    LOOKUP,
    READ,
    REDUCE,
    Formula,
    Scalar,
    walk,
)
from torchkiln.ir.builder import create, scalar_constant, scalar_type, value_of
from torchkiln.ir.program import ops_in
from torchkiln.ir.sizes import parse_size
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import SIZE

YIELD = "kiln.yield"  # A region ends with one for each of its values.

# The attribute that holds each op's `detail`.
_DETAILS = {
    ACCUMULATOR: "part",
    CONSTANT: "value",
    INDEX: "axis",
    REDUCE: "kind",
    SIZE: "expression",
    "arith.cmpf": "predicate",
    "arith.cmpi": "predicate",
}


def build_scalar(node: Scalar, operands: Sequence[ir.Value], type: ir.Type) -> ir.Value:
    """Inserts the op for one node. `type` is a scalar or a vector."""
    if node.op == CONSTANT:
        return scalar_constant(node.detail, type)
    if node.op in (READ, LOOKUP):
        return value_of(node.op, [node.detail.value, *operands], type)
    if node.op not in _DETAILS:
        return value_of(node.op, operands, type)
    detail = str(node.detail) if node.op == SIZE else node.detail
    return value_of(node.op, operands, type, **{_DETAILS[node.op]: detail})


def write_formula(region: ir.Region, formula: Formula) -> None:
    values: dict[Scalar, ir.Value] = {}
    shared: dict[Hashable, ir.Value] = {}
    with ir.InsertionPoint(region.blocks.append()):
        for node in walk(formula):
            operands = tuple(values[operand] for operand in node.operands)
            # repr() tells 0.0 from -0.0.
            detail = repr(node.detail) if node.op == CONSTANT else node.detail
            key = (node.op, operands, node.dtype.mlir, detail)
            if key not in shared:
                shared[key] = build_scalar(node, operands, scalar_type(node.dtype))
            values[node] = shared[key]
        for node in formula:
            create(YIELD, [values[node]])


def read_formula(region: ir.Region) -> Formula:
    nodes: dict[ir.Value, Scalar] = {}
    ops = ops_in(region.blocks[0])
    yielded = [op.operands[0] for op in ops if op.name == YIELD]
    for op in ops[: len(ops) - len(yielded)]:
        name, operands, result = op.name, list(op.operands), op.result
        dtype = BY_MLIR[str(result.type)]
        detail: Any = None
        if name in (READ, LOOKUP):
            detail = Tensor(operands.pop(0))
        elif name in _DETAILS:
            detail = op.attributes[_DETAILS[name]].value
            detail = parse_size(detail) if name == SIZE else detail
            detail = int(bool(detail)) if name == CONSTANT and dtype is BOOL else detail
        nodes[result] = Scalar(name, tuple(nodes[value] for value in operands), dtype, detail)
    return tuple(nodes[value] for value in yielded)
