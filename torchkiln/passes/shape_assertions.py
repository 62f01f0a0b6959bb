"""The rules on sizes as assertions in the module, so that they hold for any caller.

`lowering/entry_checks.py` adds those on the inputs' own shapes.
"""

import contextlib
from functools import partial

from torch_mlir import ir

from torchkiln.common.dtypes import DType
from torchkiln.common.expressions import evaluate, symbols_in
from torchkiln.common.shapes import describe_rule
from torchkiln.common.signature import Rule, Signature
from torchkiln.dialect import Op, scalar
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.finding import require
from torchkiln.dialect.numbers import formula_of
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.found import depends_on_values
from torchkiln.ir.locations import current_line
from torchkiln.ir.program import Program, body_of, ops_in, statements_in
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import Step
from torchkiln.ir.sizes import Dynamic, Size, product, symbol
from torchkiln.ir.torch_ops import Computed

# No machine holds more, and a count of bytes stays far from overflowing.
_MOST_BYTES = 1 << 44


def _holds(rule: Rule, signature: Signature, real: DType) -> Scalar:
    holds = formula_of(Computed(rule.condition, False, {}), real)
    examples = {x.name: x.example for x in signature.symbols}
    for name in sorted(symbols_in(rule.condition)):
        try:
            with contextlib.suppress(ValueError):
                evaluate(rule.condition, (examples | {name: 0}).__getitem__)
        except ZeroDivisionError:  # An empty input leaves nothing for the rule to be about.
            holds |= scalar.size(symbol(name)).equals(0)
    return holds


def _fits(factor: int, sizes: tuple[Size, ...]) -> Scalar:
    """Whether their product is at most the limit. It saturates, so it cannot overflow."""
    total = scalar.size(factor)
    for size in map(scalar.size, sizes):
        size = abs(size.max(-_MOST_BYTES - 1))
        total = total.min(scalar.size(_MOST_BYTES) / size.max(1) + 1) * size
    return total <= _MOST_BYTES


def _limit_bytes(function: ir.Operation) -> None:
    """Each term of a tensor's byte count, where no larger one of its kind was checked before."""
    start, checked = ops_in(body_of(function))[0], dict[tuple[object, ...], int]()
    for raw in statements_in(body_of(function)):
        op = as_kind(raw, Op)
        for count in (type.count * type.dtype.bytes for type in (op.types if op else ())):
            if not isinstance(count, Dynamic) or range_of(count).high <= _MOST_BYTES:
                continue
            for atoms, factor in count.terms:
                sizes = tuple(Dynamic((((atom,), 1),)) for atom in atoms)
                place = raw if depends_on_values(product(sizes)) else start
                if sizes and abs(factor) > checked.get(key := (place.block, *sizes), 0):
                    checked[key] = abs(factor)
                    with ir.InsertionPoint(place), raw.location:
                        message = (
                            f"a tensor{current_line()} would take over {_MOST_BYTES >> 40} TiB"
                        )
                        require(_fits(abs(factor), sizes), message)


def _run(real: DType, program: Program) -> None:
    for function, signature in zip(program.functions, program.signatures):
        _limit_bytes(function)
        with ir.InsertionPoint(ops_in(body_of(function))[0]):
            for rule in signature.rules:
                require(_holds(rule, signature, real), describe_rule(signature, rule))


def step_for(real: DType) -> Step:
    """`real` is for the few rules that compute with floats."""
    return Step("assert-shapes", "Check the rules on sizes in the module", partial(_run, real))
