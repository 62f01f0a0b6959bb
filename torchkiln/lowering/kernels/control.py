"""Loops and branches, written as Python's own. A body runs once, to build its IR."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from torch_mlir import ir
from torch_mlir.dialects import scf

from torchkiln.dialect.scalar import CONSTANT, Scalar
from torchkiln.ir.builder import for_iree
from torchkiln.ir.index import Index, RuntimeIndex, index_value, is_less, to_index
from torchkiln.lowering.kernels.vectors import Vectors, integer, wrap

Unrolling = Literal["disable", "full"]


def _trips(start: Index, stop: Index, step: int) -> range | None:
    return range(start, stop, step) if isinstance(start, int) and isinstance(stop, int) else None


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
    """Builds a loop, as in `for i in loop(0, n):`."""
    if (trips := _trips(start, stop, step)) is not None and len(trips) <= 1:
        yield from trips
        return
    op = scf.ForOp(*map(index_value, (start, stop, step)))
    with ir.InsertionPoint(op.body):
        yield RuntimeIndex(op.induction_variable)
        scf.yield_([])


def fold(
    vectors: Vectors,
    bounds: tuple[Index, Index, int],
    carried: Sequence[Scalar],
    body: Callable[[Index, list[Scalar]], Sequence[Scalar]],
    *,
    unroll: Unrolling | None = None,
) -> list[Scalar]:
    """Builds a loop over `range(*bounds)` that carries vectors from one iteration to the next.

    `unroll` is for LLVM. A loop that it unrolls spares every pass of IREE's the copies.
    """
    if (trips := _trips(*bounds)) is not None and len(trips) <= 1:
        return vectors.evaluate(body(trips[0], list(carried)) if trips else carried)
    initial = vectors.values(carried)
    op = scf.ForOp(*map(index_value, bounds), initial)
    if unroll:
        annotation = f"loop_annotation<unroll = <{unroll} = true>>"
        op.attributes["llvm.loop_annotation"] = for_iree("llvm", annotation)
    with ir.InsertionPoint(op.body):
        position, *current = op.body.arguments
        turned = body(
            RuntimeIndex(position), [wrap(v, old.dtype) for v, old in zip(current, carried)]
        )
        scf.yield_(vectors.values(turned))
    return [wrap(value, old.dtype) for value, old in zip(op.results, carried)]


@contextlib.contextmanager
def when(condition: ir.Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition).then_block):
        yield
        scf.yield_([])


def if_below(index: Index, limit: Index, *, is_certain: bool = False) -> Iterator[None]:
    """Builds `if i < n:`, written as `for _ in if_below(i, n):`. It decides now where it can."""
    if is_certain:
        yield
        return
    if isinstance(index, int) and isinstance(limit, int):
        yield from [None] * (index < limit)
        return
    with when(is_less(index, limit)):
        yield


def if_within(vectors: Vectors, position: Scalar, count: Index) -> Iterator[Index]:
    """Runs its body, with `position` as an index, only if that is from 0 up to `count`."""
    with when(vectors.number((position >= 0) & (position < integer(count)))):
        yield to_index(vectors.number(position))


def changed_if(
    vectors: Vectors,
    condition: Scalar,
    values: Sequence[Scalar],
    change: Callable[[], Sequence[Scalar]],
) -> list[Scalar]:
    """Returns what `change` gives if `condition` holds, and otherwise `values`.

    It builds a branch.
    """
    if condition.op == CONSTANT and condition.detail:
        return vectors.evaluate(change())
    old = vectors.values(values)
    results = either(
        vectors.number(condition),
        lambda: vectors.values(change()),
        lambda: old,
        [value.type for value in old],
    )
    return [wrap(value, like.dtype) for value, like in zip(results, values)]


def branch(
    vectors: Vectors, condition: Scalar, then: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    op = scf.IfOp(vectors.number(condition), has_else=True)
    for block, build in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            build()
            scf.yield_([])


def either(
    condition: ir.Value,
    then: Callable[[], Sequence[ir.Value]],
    otherwise: Callable[[], Sequence[ir.Value]],
    types: Sequence[ir.Type] = (),
) -> Sequence[ir.Value]:
    op = scf.IfOp(condition, types, has_else=True)
    for block, branch in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.yield_(list(branch()))
    return list(op.results)
