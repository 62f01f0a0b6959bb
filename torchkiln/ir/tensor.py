"""Tensors: SSA values of type `!torch.vtensor`, with symbolic shapes."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from torchkiln.common.dtypes import BY_MLIR, DType
from torchkiln.common.errors import KilnError
from torchkiln.ir.builder import create, parse_type, to_attribute, value_of
from torchkiln.ir.sizes import Shape, Size, parse_size, product, static

# The types spell a dynamic size as `?`. This attribute, on an op or on a function, lists the
# sizes of each result or argument in full.
SHAPES = "kiln.shapes"

_ARE_ERASED = ContextVar("are_erased", default=False)
_VTENSOR = re.compile(r"!torch\.vtensor<\[([\d?,]*)\],(\w+)>")


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    def with_shape(self, shape: Iterable[Size]) -> TensorType:
        return replace(self, shape=tuple(shape))

    def with_dtype(self, dtype: DType) -> TensorType:
        return replace(self, dtype=dtype)

    @property
    def _dimensions(self) -> list[str]:
        return [str(size) if isinstance(size, int) else "?" for size in self.shape]

    @property
    def torch(self) -> ir.Type:
        return parse_type(f"!torch.vtensor<[{','.join(self._dimensions)}],{self.dtype.torch_mlir}>")

    @property
    def builtin(self) -> ir.Type:
        return parse_type(f"tensor<{'x'.join([*self._dimensions, self.dtype.mlir])}>")


def spell_shape(shape: Shape) -> str:
    return "; ".join(map(str, shape))


def parse_shape(text: str) -> Shape:
    return tuple(parse_size(size) for size in text.split(";") if size.strip())


def record_shapes(op: ir.Operation, shapes: Sequence[Shape]) -> None:
    if any(static(shape) is None for shape in shapes):
        op.attributes[SHAPES] = to_attribute([spell_shape(shape) for shape in shapes])


@functools.lru_cache(maxsize=4096)
def _read_type(spelling: str, shape: str | None) -> TensorType:
    match = _VTENSOR.fullmatch(spelling)
    if not match or match[2] not in BY_MLIR:
        raise KilnError(f"{spelling} is not a tensor type of known rank and a supported dtype.")
    if shape is None and "?" in match[1]:
        raise KilnError(f"{spelling} needs a `{SHAPES}` attribute that names its dynamic sizes.")
    return TensorType(parse_shape(shape or match[1].replace(",", ";")), BY_MLIR[match[2]])


def is_tensor(value: ir.Value) -> bool:
    return str(value.type).startswith(("!torch.vtensor", "!torch.list<vtensor>"))


def defining_op(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def block_of(value: ir.Value) -> ir.Block:
    owner = value.owner
    return owner if isinstance(owner, ir.Block) else owner.operation.block


def holder_in(block: ir.Block, op: ir.Operation) -> ir.Operation:
    """Returns the op of `block` that is, or holds, `op`."""
    return op if op.block == block else holder_in(block, op.parent.operation)


@contextlib.contextmanager
def after_erasure() -> Iterator[None]:
    """Marks the time when the ops are gone, in which a tensor knows only what it was asked
    before.
    """
    token = _ARE_ERASED.set(True)
    try:
        yield
    finally:
        _ARE_ERASED.reset(token)


program_order: Callable[[ir.Operation], Any] = functools.cmp_to_key(
    lambda first, second: -1 if first.is_before_in_block(second) else 1
)


@dataclass(frozen=True)
class Tensor:
    value: ir.Value

    @functools.cached_property
    def type(self) -> TensorType:
        assert not _ARE_ERASED.get(), "a kernel's body asks for a type that its plan did not"
        spelling = str(self.value.type)
        if "?" not in spelling:
            return _read_type(spelling, None)
        holder = self.op if self.op is not None else self.value.owner.owner
        if SHAPES not in holder.attributes:
            return _read_type(spelling, None)
        return _read_type(spelling, holder.attributes[SHAPES][self.position].value)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @functools.cached_property
    def op(self) -> ir.Operation | None:
        """The producer; None for a function's argument."""
        assert not _ARE_ERASED.get(), "a kernel's body looks at the program"
        return defining_op(self.value)

    @property
    def block(self) -> ir.Block:
        return block_of(self.value)

    @property
    def position(self) -> int:
        """Which result of its op, or which argument of its function, this is."""
        if self.op is None:
            return ir.BlockArgument(self.value).arg_number
        return ir.OpResult(self.value).result_number

    @property
    def readers(self) -> list[ir.Operation]:
        """The ops that use this tensor.

        For a use inside a branch or a loop, that is the branch or loop.
        """
        block = self.block
        users = (holder_in(block, use.owner.operation) for use in self.value.uses)
        return sorted(set(users), key=program_order)


def results_of(op: ir.Operation) -> list[Tensor]:
    return [Tensor(value) for value in op.results]


def just_after(tensor: Tensor) -> ir.InsertionPoint:
    made = tensor.op
    return ir.InsertionPoint.after(made) if made else ir.InsertionPoint.at_block_begin(tensor.block)


def to_builtin(tensor: Tensor) -> ir.Value:
    """Returns the tensor under the builtin type that IREE and `scf` take."""
    return value_of("torch_c.to_builtin_tensor", [tensor.value], tensor.type.builtin)


def from_builtin(value: ir.Value, type: TensorType) -> Tensor:
    op = create("torch_c.from_builtin_tensor", [value], [type.torch])
    record_shapes(op, [type.shape])
    return Tensor(op.result)
