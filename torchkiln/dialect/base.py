"""Declaring `kiln` ops: one dataclass gives an op its MLIR definition, builder and reader."""

import dataclasses
import sys
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

from torchkiln.common.errors import KilnError
from torchkiln.dialect import scalar
from torchkiln.dialect.invariants import InvalidOp
from torchkiln.dialect.regions import YIELD, read_formula, write_formula
from torchkiln.dialect.scalar import Formula, Scalar
from torchkiln.ir.builder import create, segments
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.program import current_program
from torchkiln.ir.sizes import Shape, Size, parse_size
from torchkiln.ir.tensor import (
    Tensor,
    TensorType,
    parse_shape,
    record_shapes,
    results_of,
    spell_shape,
)
from torchkiln.ir.torch_ops import LET, SIZE

Ints = tuple[int, ...]
Tensors = tuple[Tensor, ...]
_Op = TypeVar("_Op", bound="Op")

_OPERAND, _RESULT = ext.Operand[Any], ext.Result[Any]
_OPERANDS: Any = Sequence[_OPERAND]  # type: ignore[valid-type]


class Kiln(ext.Dialect, name="kiln"):  # type: ignore[call-arg]
    pass


class _IreeCodegen(ext.Dialect, name="iree_codegen"):  # type: ignore[call-arg]
    """A stand-in: a memref's memory space must be an attribute of a registered dialect."""


class _WorkgroupLocal(_IreeCodegen.Attribute, name="workgroup_local"):  # type: ignore[call-arg,name-defined]
    pass


@dataclass(frozen=True)
class _Codec:
    constraint: Any
    read: Callable[[Any], Any] = lambda attribute: attribute.value
    write: Callable[[Any], Any] = lambda value: value


_ATTRIBUTES: dict[Any, _Codec] = {
    bool: _Codec(ir.IntegerAttr),
    int: _Codec(ir.IntegerAttr),
    float: _Codec(ir.FloatAttr, write=float),
    str: _Codec(ir.StringAttr),
    Ints: _Codec(Any, tuple, tuple),
    Size: _Codec(ir.StringAttr, lambda text: parse_size(text.value), str),
    Shape: _Codec(ir.StringAttr, lambda text: parse_shape(text.value), spell_shape),
}
# IRDL gives all values of one variadic list the same type. So a list of tensors is a region that
# reads each, and several results are several optional ones.
_REGIONS: dict[Any, _Codec] = {
    Formula: _Codec(ext.Region, tuple),
    Scalar: _Codec(ext.Region, lambda formula: formula[0], lambda value: (value,)),
    Tensors: _Codec(
        ext.Region,
        lambda formula: tuple(node.detail for node in formula),
        lambda tensors: tuple(Scalar(scalar.READ, (), x.dtype, x) for x in tensors),
    ),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """A `kiln` op as a value. `of` lifts one from the IR and `emit` inserts one."""

    NAME: ClassVar[str]
    FIELDS: ClassVar[dict[str, Any]]
    MOST_RESULTS: ClassVar[int] = 1
    IS_FREE: ClassVar[bool] = False  # Whether it costs nothing to repeat, as a view does.

    types: tuple[TensorType, ...]
    origin: ir.Operation = field(default=None, repr=False)

    @property
    def type(self) -> TensorType:
        return self.types[0]

    @property
    def results(self) -> list[Tensor]:
        return results_of(self.origin)

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def work(self) -> Size:
        """Roughly how many operations it takes."""
        return sum(type.count for type in self.types)

    def verify(self) -> None:
        """Calls `require` for each invariant of the op."""

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def emit(self) -> Tensor:
        return self.emit_all()[0]

    def emit_all(self) -> list[Tensor]:
        operands: list[ir.Value] = []
        formulas: list[Formula] = []
        attributes = {}
        for name, kind in self.FIELDS.items():
            value = getattr(self, name)
            if kind is Tensor:
                operands.append(value.value)
            elif kind in _REGIONS:
                formulas.append(_REGIONS[kind].write(value))
            else:
                attributes[name] = _ATTRIBUTES[kind].write(value)
        if self.MOST_RESULTS > 1:
            present = (int(slot < len(self.types)) for slot in range(self.MOST_RESULTS))
            attributes["resultSegmentSizes"] = segments(*present)
        op = create(
            self.NAME, operands, [type.torch for type in self.types], len(formulas), **attributes
        )
        record_shapes(op, [type.shape for type in self.types])
        for region, formula in zip(op.regions, formulas):
            write_formula(region, formula)
        return results_of(op)

    @classmethod
    def of(cls, op: ir.Operation) -> Self:
        if not len(op.results):
            return cls.read(op)
        readings, key = current_program().rewriter.readings, op.results[0]
        if key not in readings:
            readings[key] = cls.read(op)
        return readings[key]

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        operands, regions = map(Tensor, op.operands), map(read_formula, op.regions)
        values: dict[str, Any] = {}
        for name, kind in cls.FIELDS.items():
            if kind is Tensor:
                values[name] = next(operands)
            elif kind in _REGIONS:
                values[name] = _REGIONS[kind].read(next(regions))
            else:
                values[name] = _ATTRIBUTES[kind].read(op.attributes[name])
        return cls(types=tuple(result.type for result in results_of(op)), origin=op, **values)


KINDS: dict[str, type[Op]] = {}


def producer(tensor: Tensor, *kinds: type[_Op]) -> _Op | None:
    """Returns the op that makes `tensor`, if it is of one of these kinds.

    Work from outside a branch or a loop is not seen, so that no rewrite can move it in.
    """
    op, here = as_kind(tensor.op, *kinds), current_program().rewriter.block
    return op if op and (op.IS_FREE or here is None or op.origin.block == here) else None


def as_kind(op: ir.Operation | None, *kinds: type[_Op]) -> _Op | None:
    kind = KINDS.get(op.name) if op is not None else None
    return kind.of(op) if kind is not None and issubclass(kind, kinds) else None


@dataclass_transform(kw_only_default=True, frozen_default=True, eq_default=False)
def kiln_op(name: str, *, pure: bool = True) -> Callable[[type[_Op]], type[_Op]]:
    """Declares an op. Tensor fields are operands, formulas are regions, the rest attributes."""

    def declare(cls: type[_Op]) -> type[_Op]:
        cls = dataclass(frozen=True, kw_only=True, eq=False)(cls)
        cls.NAME = f"kiln.{name}"
        own = (item for item in dataclasses.fields(cls) if item.name not in ("types", "origin"))
        cls.FIELDS = {item.name: item.type for item in own}
        KINDS[cls.NAME] = cls
        codecs = _ATTRIBUTES | _REGIONS
        fields = {
            key: _OPERAND if kind is Tensor else codecs[kind].constraint
            for key, kind in cls.FIELDS.items()
        }
        fields |= {f"output{slot}": _RESULT | None for slot in range(cls.MOST_RESULTS)}
        _define(cls.NAME, fields, [ir.NoTerminatorTrait, *[ext.Pure] * pure], _verifier(cls))
        return cls

    return declare


def _verifier(kind: type[Op]) -> Callable[[Any], bool]:
    def verify(op: Any) -> bool:
        try:
            kind.read(op.operation).verify()
        except (InvalidOp, KilnError) as error:
            op.location.emit_error(f"'{kind.NAME}' op {error}")
            return False
        except (AttributeError, LookupError, StopIteration, TypeError, ValueError):
            op.location.emit_error(f"'{kind.NAME}' op lacks an operand, attribute or region")
            return False
        return True

    return verify


def _define(
    name: str, fields: dict[str, Any], traits: list[Any], verify: Callable[..., bool] | None = None
) -> None:
    body: dict[str, Any] = {"__annotations__": fields}
    if verify:
        body["verify_region_invariants"] = staticmethod(verify)
    options = {"name": name.removeprefix("kiln."), "traits": traits}
    types.new_class(name, (Kiln.Operation,), options, lambda namespace: namespace.update(body))


for _name, _fields in {
    WEIGHT: {"key": ir.StringAttr},
    SIZE: {"items": _OPERAND | None, "expression": ir.StringAttr},
    scalar.READ: {"tensor": _OPERAND},
    scalar.LOOKUP: {"tensor": _OPERAND, "indices": _OPERANDS},
    scalar.ROUND: {"element": _OPERAND, "low": _OPERAND, "high": _OPERAND},
    scalar.INDEX: {"axis": ir.IntegerAttr},
    scalar.ACCUMULATOR: {"part": ir.IntegerAttr},
    scalar.REDUCE: {"element": _OPERAND, "kind": ir.StringAttr},
}.items():
    _define(_name, _fields | {"output": _RESULT}, [ext.Pure])
_define(YIELD, {"element": _OPERAND}, [])
_define(LET, {"index": _OPERAND, "symbol": ir.StringAttr}, [])

# For each op that they hand out, the bindings try to import a module for its dialect, and they do
# not remember a failure. An empty one saves a search of the disk each time.
for _name in ("kiln", "torch_c", "flow", "hal", "stream", "util"):
    if find_spec(_module := f"torch_mlir.dialects.{_name}") is None:
        sys.modules[_module] = module_from_spec(ModuleSpec(_module, None))

_LOADING = threading.Lock()  # Concurrent loads of a Python dialect crash.


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # IREE's own: flow, stream and util.
    with _LOADING, context, ir.Location.unknown():
        torch_dialect.register_dialect(context)
        for dialect in (Kiln, _IreeCodegen):
            dialect.load()
            del dialect._mlir_module  # It would keep the context alive.
        # The only way to load `torch_c` is to run a pass that depends on it.
        conversion = PassManager.parse("builtin.module(torch-func-backend-type-conversion)")
        conversion.run(ir.Module.create().operation)
    return context
