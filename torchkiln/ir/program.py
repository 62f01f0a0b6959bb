"""A module under compilation, with what travels beside its IR."""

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

from torchkiln.ir.builder import forget_types

_CURRENT: ContextVar[Program] = ContextVar("program")


@dataclass(frozen=True)
class Remark:
    """A rewrite that applied, or one that nearly did and the reason why not."""

    pass_name: str
    op: str
    source: str | None
    reason: str | None = None


@dataclass(frozen=True)
class Dispatch:
    """What a generated kernel does, for profiles. The counts are size expressions."""

    op: str
    source: str | None
    flops: str
    bytes: str


@dataclass(frozen=True)
class Summary:
    """What outlives the program, whose context holds on to every weight."""

    rewrites: dict[str, int]
    dispatches: dict[str, Dispatch]
    examples: dict[str, int]


class Weights:
    """Arrays by name. They stay outside MLIR, which can neither read back nor free a resource."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Hashable, str] = {}
        self._numbers = itertools.count()

    @staticmethod
    def _key(array: np.ndarray) -> Hashable:
        return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype

    def name_of(self, array: np.ndarray) -> str | None:
        """Two views of the same memory, such as tied weights, have one name."""
        name = self._names.get(self._key(array))
        return name if name in self.arrays else None

    def add(self, array: np.ndarray) -> str:
        name = self._names[self._key(array)] = self.name_of(array) or f"weight{next(self._numbers)}"
        self.arrays.setdefault(name, array)
        return name

    def keep_only(self, names: set[str]) -> None:
        self.arrays = {name: array for name, array in self.arrays.items() if name in names}


@dataclass
class Program:
    module: ir.Module
    weights: Weights = field(default_factory=Weights)
    # Each size symbol's value in the example inputs.
    examples: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # Of each symbol.
    # Conditions on sizes that a rewrite relies on, each with its source line.
    assumed: list[tuple[str, str | None]] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    dispatches: dict[str, Dispatch] = field(default_factory=dict)
    launches: list[Dispatch] = field(default_factory=list)  # Each use of one of those.
    # What the rules of one pass share across functions, such as packed weights.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def functions(self) -> list[ir.Operation]:
        ops = (op.operation for op in self.module.body.operations)
        return [op for op in ops if op.name == "func.func"]

    def summary(self) -> Summary:
        applied = Counter(remark.pass_name for remark in self.remarks if remark.reason is None)
        return Summary(dict(applied), self.dispatches, self.examples)

    @contextlib.contextmanager
    def active(self) -> Iterator[Program]:
        """Make this the program that builders add to, as `with` does for an MLIR context."""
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


def name_of(function: ir.Operation) -> str:
    return function.attributes["sym_name"].value


def update_function_type(function: ir.Operation) -> None:
    block = body_of(function)
    results = [value.type for value in ops_in(block)[-1].operands]
    type = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(type)
