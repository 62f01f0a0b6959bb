"""Passes as sets of small rewrite functions, whose failed matches say why."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from torch_mlir import ir

from torchkiln.ir.builder import create
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.locations import source_line
from torchkiln.ir.program import Program, Remark, body_of, ops_in
from torchkiln.ir.tensor import Tensor, defining_op, record_shapes, results_of
from torchkiln.ir.torch_ops import Opaque, arguments_of, op_name

# What a rule returns: a tensor for each result (None to leave one as it is), or None if the op
# is not of its concern.
Replacement = Tensor | Sequence[Tensor | None] | None
_Rule = TypeVar("_Rule", bound=Callable[..., Replacement])

# Marks an op to erase after the sweep. Until then a handle to it stays valid.
_RETIRED = "kiln.retired"


class NoMatch(Exception):
    """The op is a near miss. The message completes "not rewritten, because …"."""


class OpKind(Protocol):
    NAME: str

    def read(self, op: ir.Operation) -> Any: ...


class Pass:
    """Rules by op name, each tried once on each op, in program order or its reverse.

    A rule for a `kiln` op takes that op. A rule for a torch op takes its first result, then its
    operands as Python values. Rules build at the op's position and source line.
    """

    def __init__(self, name: str, summary: str, *, backwards: bool = False) -> None:
        self.name, self.summary = name, summary
        self._backwards = backwards
        self._rules: dict[str, list[Callable[[ir.Operation], Replacement]]] = {}

    def rule(self, *kinds: str | OpKind) -> Callable[[_Rule], _Rule]:
        def register(function: _Rule) -> _Rule:
            for kind in kinds:
                name = kind if isinstance(kind, str) else kind.NAME
                self._rules.setdefault(name, []).append(_bind(function, kind))
            return function

        return register

    @property
    def op_names(self) -> frozenset[str]:
        return frozenset(self._rules)

    def run(self, program: Program) -> None:
        for function in program.functions:
            ops = ops_in(body_of(function))
            for op in reversed(ops) if self._backwards else ops:
                if op_name(op) in self._rules and _RETIRED not in op.attributes:
                    self._apply(program, op)
        program.memo.clear()
        remove_dead_code(program)

    def _apply(self, program: Program, op: ir.Operation) -> None:
        name = op_name(op)
        reasons: list[str | None] = []
        if len(op.results) and _is_dead(op):
            _retire(op)
            return
        for rule in self._rules[name]:
            try:
                with ir.InsertionPoint(op), op.location:
                    replacement = rule(op)
                    if replacement is None:
                        continue
                    news = [replacement] if isinstance(replacement, Tensor) else replacement
                    for old, new in zip(results_of(op), news):
                        if new is not None:
                            replace_uses(old, new)
            except NoMatch as miss:
                reasons.append(str(miss))
                continue
            reasons = [None]
            _retire(op)
            break
        line = source_line(op.location) if reasons else None
        program.remarks += [Remark(self.name, name, line, reason) for reason in reasons]


def _bind(
    function: Callable[..., Replacement], kind: str | OpKind
) -> Callable[[ir.Operation], Replacement]:
    if not isinstance(kind, str):
        return lambda op: function(kind.read(op))

    def call(op: ir.Operation) -> Replacement:
        arguments = arguments_of(op)
        flat = [x for item in arguments for x in (item if isinstance(item, list) else [item])]
        if any(isinstance(item, Opaque) for item in flat):
            raise NoMatch("an argument is computed from the values of a tensor")
        return function(Tensor(op.results[0]) if len(op.results) else None, *arguments)

    return call


def replace_uses(old: Tensor, new: Tensor) -> None:
    if new.value.type != old.value.type:
        assert (new.rank, new.dtype) == (old.rank, old.dtype), f"{new.type} for {old.type}"
        # One of the two knows a size to be static.
        cast = create("kiln.reshape", [new.value], [old.type.torch])
        record_shapes(cast, [old.shape])
        new = Tensor(cast.result)
    old.value.replace_all_uses_with(new.value)


def _is_dead(op: ir.Operation) -> bool:
    return not any(next(iter(result.uses), None) for result in op.results)


def nested_ops(op: ir.Operation) -> Iterator[ir.Operation]:
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in ops_in(block):
                yield from nested_ops(inner)


def _retire(root: ir.Operation) -> None:
    """Cut a dead op, and what dies with it, from its operands, so that reader counts stay true."""
    pending = [root]
    while pending:
        op = pending.pop()
        if _RETIRED in op.attributes or not _is_dead(op):
            continue
        op.attributes[_RETIRED] = ir.UnitAttr.get()
        block = op.block
        for inner in nested_ops(op):
            for position, operand in enumerate(inner.operands):
                producer = defining_op(operand)
                if producer is not None and producer.block == block:
                    pending.append(producer)
                elif producer is not None or operand.owner != block:
                    continue
                inner.operands[position] = _placeholder(block)


def _placeholder(block: ir.Block) -> ir.Value:
    first = block.operations[0].operation
    if first.name != "builtin.unrealized_conversion_cast":
        with ir.InsertionPoint.at_block_begin(block):
            first = create("builtin.unrealized_conversion_cast", [], [ir.NoneType.get()])
    return first.result


def remove_dead_code(program: Program) -> None:
    """Nothing upstream removes dead torch ops. Unused weights go too."""
    weights = set()
    for function in program.functions:
        for op in reversed(ops_in(body_of(function))):
            if _RETIRED in op.attributes or (len(op.results) and _is_dead(op)):
                op.erase()
            elif op.name == WEIGHT:
                weights.add(op.attributes["key"].value)
    program.weights.keep_only(weights)
