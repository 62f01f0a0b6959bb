"""Creating MLIR ops and attributes from Python values."""

import functools
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.common.dtypes import DType

# The `llvm` dialect, for an op whose bytecode differs between our MLIR and IREE's. Under this name
# it is written generically, and the name is put right in the file.
OPAQUE_LLVM = "l$vm"


def to_attribute(value: Any) -> ir.Attribute:
    match value:
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get_f64(value)
        case str():
            return ir.StringAttr.get(value)
        case tuple():
            return ir.DenseI64ArrayAttr.get(list(value))
        case list():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
        case ir.Type():
            return ir.TypeAttr.get(value)
    return value


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    regions: int = 0,
    /,
    **attributes: Any,
) -> ir.Operation:
    """Inserts an op by its generic form, which also serves IREE's dialects, unregistered here."""
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(
        name, list(results), list(operands), converted, regions=regions
    ).operation


def value_of(
    name: str, operands: Sequence[ir.Value], result: ir.Type, /, **attributes: Any
) -> ir.Value:
    return create(name, operands, [result], **attributes).result


def intrinsic(name: str, operands: Sequence[ir.Value], *results: ir.Type) -> ir.Operation:
    """Calls one of LLVM's intrinsics."""
    counts = {"operandSegmentSizes": segments(len(operands), 0), "op_bundle_sizes": segments()}
    return create("llvm.call_intrinsic", operands, results, intrin=name, **counts)


def for_iree(dialect: str, text: str) -> ir.Attribute:
    """Returns an attribute that stays text until IREE reads it: its MLIR differs from ours."""
    return ir.OpaqueAttr.get(dialect, text.encode(), ir.NoneType.get())


def segments(*counts: int) -> ir.Attribute:
    """Returns an `operandSegmentSizes` attribute."""
    return ir.DenseI32ArrayAttr.get(list(counts))


@functools.lru_cache(maxsize=1024)
def _parse_type(text: str, context: ir.Context) -> ir.Type:
    return ir.Type.parse(text, context)


def parse_type(text: str) -> ir.Type:
    return _parse_type(text, ir.Context.current)


def forget_types() -> None:
    """Lets go of cached types, which keep their context alive."""
    _parse_type.cache_clear()


def scalar_type(dtype: DType) -> ir.Type:
    return parse_type(dtype.mlir)


def scalar_constant(number: float, type: ir.Type) -> ir.Value:
    if isinstance(type, ir.FloatType):
        attribute = ir.FloatAttr.get(type, float(number))
    else:
        bits = type.width if isinstance(type, ir.IntegerType) else 64
        half = 1 << (bits - 1)
        attribute = ir.IntegerAttr.get(type, (int(number) + half) % (2 * half) - half)
    return arith.constant(type, attribute)
