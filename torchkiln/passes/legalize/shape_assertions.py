"""Shape guards as assertions in the module, so that they hold for any caller.

`lowering/host/entry_checks.py` adds those on the inputs' own shapes.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

from torch_mlir import ir

from torchkiln.analysis.views import behind_views
from torchkiln.common.dtypes import DType
from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import evaluate, symbols_in
from torchkiln.common.shapes import describe_guard
from torchkiln.common.signature import ShapeGuard, Signature
from torchkiln.dialect import Map, Op, scalar
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.movement import View
from torchkiln.dialect.numbers import formula_of
from torchkiln.dialect.scalar import Scalar
from torchkiln.dialect.unbacked import require
from torchkiln.ir.constants import array_of
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.program import Program, body_of, ops_in, statements_in
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Step
from torchkiln.ir.sizes import Size, monomials, product, symbol
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import Computed
from torchkiln.ir.unbacked import depends_on_values


def _holds(guard: ShapeGuard, signature: Signature, real: DType) -> Scalar:
    holds = formula_of(Computed(guard.condition, False, {}), real)
    examples = {x.name: x.example for x in signature.symbols}
    for name in sorted(symbols_in(guard.condition)):
        try:
            with contextlib.suppress(ValueError):
                evaluate(guard.condition, (examples | {name: 0}).__getitem__)
        except ZeroDivisionError:  # An empty input leaves nothing for the guard to be about.
            holds |= scalar.size(symbol(name)).equals(0)
    return holds


def _fits(factor: int, sizes: tuple[Size, ...], limit: int) -> Scalar:
    """Returns whether a product of sizes is at most the limit.

    It saturates, so it cannot overflow.
    """
    total = scalar.size(factor)
    for size in map(scalar.size, sizes):
        size = abs(size.max(-limit - 1))
        total = total.min(scalar.size(limit) / size.max(1) + 1) * size
    return total <= limit


def _is_weight(op: Op) -> bool:
    is_static_view = isinstance(op, View) and isinstance(op.result.type.count, int)
    return is_static_view and array_of(behind_views(op.result)) is not None


def _byte_counts(function: ir.Operation) -> Iterator[tuple[ir.Operation, Size]]:
    """Yields the bytes of each input and result, but for views of a weight, which may yet be
    rounded.
    """
    block = body_of(function)
    for argument in map(Tensor, block.arguments):
        yield ops_in(block)[0], argument.type.count * argument.dtype.bytes
    for raw in statements_in(block):
        op = as_kind(raw, Op)
        if op and not _is_weight(op):
            yield from ((raw, type.count * type.dtype.bytes) for type in op.types)
        if isinstance(op, Map):  # It may reduce a constant, which is no tensor.
            yield raw, product(op.shape)


def _limit_bytes(function: ir.Operation, limit: int) -> None:
    """Checks each term of a tensor's byte count, unless a larger one of its kind was checked."""
    start, checked = ops_in(body_of(function))[0], dict[tuple[object, ...], int]()
    for raw, count in list(_byte_counts(function)):
        if range_of(count).high <= limit:
            continue
        message = (
            f"a tensor{at_line(source_line(raw.location))} would take over "
            f"{limit / 2**30:,.0f} GiB of memory, the target's limit. Use smaller sizes"
        )
        if isinstance(count, int):
            raise KilnError(f"{message}.")
        for factor, sizes in monomials(count):
            place = raw if depends_on_values(*sizes) else start
            if sizes and abs(factor) > checked.get(key := (place.block, *sizes), 0):
                checked[key] = abs(factor)
                with ir.InsertionPoint(place), raw.location:
                    require(_fits(abs(factor), sizes, limit), message)


def _run(real: DType, most_bytes: int, program: Program) -> None:
    for function in program.functions:
        _limit_bytes(function, most_bytes)
    for function, signature in program.entry_points:
        with ir.InsertionPoint(ops_in(body_of(function))[0]):
            for guard in signature.rules:
                require(_holds(guard, signature, real), describe_guard(signature, guard))


def step_for(real: DType, most_bytes: int) -> Step:
    """Returns the step.

    `real` is for guards that compute with floats. `most_bytes` is for one tensor.
    """
    summary = "Check the shape guards in the module"
    return Step("assert-shapes", summary, partial(_run, real, most_bytes))
