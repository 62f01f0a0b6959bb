"""The module under compilation, and helpers to walk it."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch_mlir import ir

from torchkiln.common.signature import Signature
from torchkiln.ir.builder import forget_types
from torchkiln.ir.sizes import Size

_CURRENT: ContextVar[Program] = ContextVar("program")
_CONTROL_FLOW = ("scf.if", "scf.for", "scf.while")


@dataclass(frozen=True)
class Remark:
    """A rewrite that applied, or one that nearly did and the reason why not."""

    pass_name: str
    op: str
    source: str | None
    reason: str | None = None


@dataclass
class UnbackedSize:
    """A size that depends on a tensor's values, as that of `nonzero`'s result does."""

    origin: str  # The op and its line, for messages.
    bound: Size  # In the inputs' symbols. It guides estimates, never results.
    is_defined: bool = False
    index: ir.Value | None = None  # On the host, once its definition has been lowered.


class Weights:
    """Arrays by name. They stay outside MLIR, which can neither read back nor free a resource."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Hashable, str] = {}
        self._numbers = itertools.count()
        # By name: how a packed weight was made, if it is to be made again when the module starts.
        self.origins: dict[str, Any] | None = None

    @staticmethod
    def _key(array: np.ndarray) -> Hashable:
        return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype

    def name_of(self, array: np.ndarray) -> str | None:
        """Returns an array's name.

        Two views of the same memory, such as tied weights, have one name.
        """
        name = self._names.get(self._key(array))
        return name if name in self.arrays else None

    def add(self, array: np.ndarray) -> str:
        name = self._names[self._key(array)] = self.name_of(array) or f"weight{next(self._numbers)}"
        self.arrays.setdefault(name, array)
        return name

    def keep_only(self, names: set[str]) -> None:
        self.arrays = {name: array for name, array in self.arrays.items() if name in names}


@dataclass
class SizeSymbols:
    """What is known about the symbols that stand for dynamic sizes."""

    examples: dict[str, int] = field(default_factory=dict)  # Values in the example inputs.
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    unbacked: dict[str, UnbackedSize] = field(default_factory=dict)
    # Conditions that a rewrite relies on, each with its source line.
    assumed: list[tuple[str, str | None]] = field(default_factory=list)


@dataclass
class Interface:
    """How the runtime calls the module's functions, and the state that they share."""

    signatures: list[Signature] = field(default_factory=list)  # One for each function.
    # The buffers that any entry point changes, by name, with their first values.
    state: list[tuple[str, np.ndarray]] = field(default_factory=list)
    caches: set[int] = field(default_factory=set)  # The buffers that hold keys or values.
    keeps_floats: set[str] = field(default_factory=set)  # The functions that no option rounds.


@dataclass
class Rewriter:
    """Working memory of the pass that is running. No later stage depends on it."""

    block: ir.Block | None = None  # Of the op that is being rewritten.
    # What the rewrites of one pass share across functions, such as packed weights.
    memo: dict[Hashable, Any] = field(default_factory=dict)
    # `kiln` ops as values, by their first result: an op's own hash changes whenever the op does.
    readings: dict[ir.Value, Any] = field(default_factory=dict)


@dataclass
class Program:
    """An MLIR module, and the parts of it that are kept in Python.

    What a stage produces beside the program, such as its kernels, is that stage's own result.
    """

    module: ir.Module
    weights: Weights = field(default_factory=Weights)
    sizes: SizeSymbols = field(default_factory=SizeSymbols)
    interface: Interface = field(default_factory=Interface)
    remarks: list[Remark] = field(default_factory=list)
    rewriter: Rewriter = field(default_factory=Rewriter)

    @property
    def entry_points(self) -> list[tuple[ir.Operation, Signature]]:
        return list(zip(self.functions, self.interface.signatures))

    @property
    def functions(self) -> list[ir.Operation]:
        ops = (op.operation for op in self.module.body.operations)
        return [op for op in ops if op.name == "func.func"]

    @property
    def statements(self) -> list[ir.Operation]:
        return [op for function in self.functions for op in statements_in(body_of(function))]

    @property
    def rewrites(self) -> dict[str, int]:
        return dict(Counter(remark.pass_name for remark in self.remarks if remark.reason is None))

    def forget_reading(self, op: ir.Operation) -> None:
        if len(op.results):
            self.rewriter.readings.pop(op.results[0], None)

    @contextlib.contextmanager
    def active(self) -> Iterator[Program]:
        """Makes this the program that builders add to, as `with` does for an MLIR context."""
        token = _CURRENT.set(self)
        try:
            with self.module.context, ir.Location.unknown():
                yield self
        finally:
            _CURRENT.reset(token)
            forget_types()


def current_program() -> Program:
    return _CURRENT.get()


def body_of(function: ir.Operation) -> ir.Block:
    return function.regions[0].blocks[0]


def ops_in(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    """Returns the bodies of a branch or a loop.

    Other ops' regions hold formulas, not statements.
    """
    if op.name not in _CONTROL_FLOW:
        return []
    return [block for region in op.regions for block in region.blocks]


def is_nested(op: ir.Operation) -> bool:
    """Returns whether it is in a branch or a loop."""
    return op.parent.operation.name in _CONTROL_FLOW


def statements_in(block: ir.Block) -> list[ir.Operation]:
    """Lists a block's ops in program order, with those inside a branch or a loop after it."""
    found = []
    for op in ops_in(block):
        found.append(op)
        for inner in blocks_of(op):
            found += statements_in(inner)
    return found


def function_of(op: ir.Operation) -> ir.Operation:
    return op if op.name == "func.func" else function_of(op.parent.operation)


def name_of(function: ir.Operation) -> str:
    return function.attributes["sym_name"].value


def keeps_floats(op: ir.Operation) -> bool:
    return name_of(function_of(op)) in current_program().interface.keeps_floats


def update_function_type(function: ir.Operation) -> None:
    block = body_of(function)
    results = [value.type for value in ops_in(block)[-1].operands]
    type = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(type)


_PLUMBING = ("torch.constant.", "torch.prim.", "torch.vtensor.literal")


def torch_ops(program: Program) -> Iterator[ir.Operation]:
    """Yields the ops that no pass converted, which IREE has to lower."""
    for op in program.statements:
        if op.name.startswith("torch.") and not op.name.startswith(_PLUMBING):
            yield op
