"""Passes as tables of small rewrites, whose failed matches say why."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch_mlir import ir

from torchkiln.ir.builder import create
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.locations import source_line
from torchkiln.ir.program import (
    Program,
    Remark,
    blocks_of,
    body_of,
    current_program,
    function_of,
    ops_in,
    statements_in,
    update_function_type,
)
from torchkiln.ir.tensor import Tensor, block_of, defining_op, holder_in, record_shapes, results_of
from torchkiln.ir.torch_ops import Opaque, arguments_of, op_name

# What a rewrite returns: a tensor for each result (None to leave one as it is), or None if the op
# is not of its concern.
Replacement = Tensor | Sequence[Tensor | None] | None
_Function = TypeVar("_Function", bound=Callable[..., Replacement])

# Marks an op to erase after the sweep. Until then a handle to it stays valid.
_RETIRED = "kiln.retired"


class NoMatch(Exception):
    """The op is a near miss. The message completes "not rewritten, because …"."""


class OpKind(Protocol):
    NAME: str

    def of(self, op: ir.Operation) -> Any: ...


@dataclass(frozen=True)
class Step:
    """A transformation of a whole program, for work that is not a table of rewrites."""

    name: str
    summary: str
    run: Callable[[Program], None]


@dataclass(frozen=True)
class _Rewrite:
    function: Callable[..., Replacement]
    kind: str | OpKind
    after: Callable[..., Replacement] | None
    pass_name: str  # That reports count it under.

    def __call__(self, op: ir.Operation) -> Replacement:
        if not isinstance(self.kind, str):
            return self.function(self.kind.of(op))
        arguments = arguments_of(op)
        flat = [x for item in arguments for x in (item if isinstance(item, list) else [item])]
        if any(isinstance(item, Opaque) for item in flat):
            raise NoMatch("an argument is computed from the values of a tensor")
        return self.function(Tensor(op.results[0]) if len(op.results) else None, *arguments)


class Pass:
    """Rewrites by op name, each tried once on each op, in program order or its reverse.

    A rewrite of a `kiln` op takes that op. One of a torch op takes its first result, then its
    operands as Python values. It builds at the op's position and source line.
    """

    def __init__(self, name: str, summary: str, *parts: Pass, backwards: bool = False) -> None:
        """With `parts`, the pass does all of their rewrites in one sweep."""
        self.name, self.summary, self.parts = name, summary, parts
        self._backwards = backwards
        self._table: dict[str, list[_Rewrite]] = {}
        for part in parts:
            for rewrites in part._table.values():
                for rewrite in rewrites:
                    self._add(rewrite)

    def rewrite(
        self, *kinds: str | OpKind, after: Callable[..., Replacement] | None = None
    ) -> Callable[[_Function], _Function]:
        """Registers a rewrite for these ops.

        A second rewrite of one op must name the first, as `after`.
        """

        def register(function: _Function) -> _Function:
            for kind in kinds:
                self._add(_Rewrite(function, kind, after, self.name))
            return function

        return register

    def _add(self, rewrite: _Rewrite) -> None:
        name = rewrite.kind if isinstance(rewrite.kind, str) else rewrite.kind.NAME
        earlier = self._table.setdefault(name, [])
        if earlier and earlier[-1].function is not rewrite.after:
            raise ValueError(f"{name} already has a rewrite, in {earlier[-1].pass_name}")
        earlier.append(rewrite)

    @property
    def op_names(self) -> frozenset[str]:
        return frozenset(self._table)

    def run(self, program: Program) -> None:
        is_touched = False
        for function in program.functions:
            ops = statements_in(body_of(function))
            for op in reversed(ops) if self._backwards else ops:
                if (name := op_name(op)) in self._table and _RETIRED not in op.attributes:
                    is_touched, program.rewriter.block = True, op.block
                    self._apply(program, op, name)
        program.rewriter.block = None
        program.rewriter.memo.clear()
        if is_touched:
            remove_dead_code(program)

    def _apply(self, program: Program, op: ir.Operation, name: str) -> None:
        outcomes: list[tuple[_Rewrite, str | None]] = []
        if len(op.results) and is_dead(op):
            _retire(op)
            return
        for rewrite in self._table[name]:
            try:
                with ir.InsertionPoint(op), op.location:
                    replacement = rewrite(op)
                    if replacement is None:
                        continue
                    news = [replacement] if isinstance(replacement, Tensor) else replacement
                    for old, new in zip(results_of(op), news):
                        if new is not None:
                            replace_uses(old, new)
            except NoMatch as miss:
                outcomes.append((rewrite, str(miss)))
                continue
            outcomes = [(rewrite, None)]
            _retire(op)
            break
        line = source_line(op.location) if outcomes else None
        program.remarks += [Remark(x.pass_name, name, line, reason) for x, reason in outcomes]


def replace_uses(old: Tensor, new: Tensor, *, within: ir.Operation | None = None) -> None:
    if new.value.type != old.value.type:
        assert (new.rank, new.dtype) == (old.rank, old.dtype), f"{new.type} for {old.type}"
        # One of the two knows a size to be static.
        cast = create("kiln.reshape", [new.value], [old.type.torch])
        record_shapes(cast, [old.shape])
        new = Tensor(cast.result)
    program = current_program()
    for use in list(old.value.uses):
        user = use.owner.operation
        if within is None or holder_in(within.block, user) == within:
            program.forget_reading(user)
            program.forget_reading(user.parent.operation)  # The use may be in a formula.
            user.operands[use.operand_number] = new.value


def erase(op: ir.Operation) -> None:
    for gone in [op, *(x for block in blocks_of(op) for x in statements_in(block))]:
        current_program().forget_reading(gone)  # A new op may get its address.
    op.erase()


def insert_results(function: ir.Operation, position: int, values: Sequence[ir.Value]) -> None:
    terminator = ops_in(body_of(function))[-1]
    results = list(terminator.operands)
    with ir.InsertionPoint(terminator):
        create("func.return", [*results[:position], *values, *results[position:]])
    erase(terminator)
    update_function_type(function)


def is_dead(op: ir.Operation) -> bool:
    for result in op.results:
        for _ in result.uses:
            return False
    return True


def _nested_ops(op: ir.Operation) -> Iterator[ir.Operation]:
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in ops_in(block):
                yield from _nested_ops(inner)


def _retire(root: ir.Operation) -> None:
    """Cuts a dead op, and what dies with it, from its operands, so that reader counts stay true."""
    pending, nothing = [root], None
    while pending:
        op = pending.pop()
        if _RETIRED in op.attributes or not is_dead(op):
            continue
        for statement in [op, *(x for block in blocks_of(op) for x in statements_in(block))]:
            statement.attributes[_RETIRED] = ir.UnitAttr.get()
            current_program().forget_reading(statement)
        nested = list(_nested_ops(op))
        own = {block for inner in nested for region in inner.regions for block in region.blocks}
        for inner in nested:
            for position, operand in enumerate(inner.operands):
                if block_of(operand) not in own:
                    pending += filter(None, [defining_op(operand)])
                    inner.operands[position] = nothing = nothing or _placeholder(op)


def _placeholder(op: ir.Operation) -> ir.Value:
    block = body_of(function_of(op))
    first = block.operations[0].operation
    if first.name != "builtin.unrealized_conversion_cast" or _RETIRED in first.attributes:
        with ir.InsertionPoint.at_block_begin(block):
            first = create("builtin.unrealized_conversion_cast", [], [ir.NoneType.get()])
    return first.result


def remove_dead_code(program: Program) -> None:
    """Removes dead ops and unused weights. Nothing upstream removes dead torch ops."""
    weights = set()

    def sweep(block: ir.Block) -> None:
        for op in reversed(ops_in(block)):
            if _RETIRED in op.attributes or (len(op.results) and is_dead(op)):
                erase(op)
            elif op.name == WEIGHT:
                weights.add(op.attributes["key"].value)
            else:
                for inner in blocks_of(op):
                    sweep(inner)

    for function in program.functions:
        sweep(body_of(function))
    program.weights.keep_only(weights)
