"""Checking a call's shapes against the rules that the module was compiled under."""

from collections.abc import Sequence

from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import evaluate, symbols_in
from torchkiln.common.signature import Signature, Symbol


def _spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def bind_symbols(signature: Signature, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The value of each size symbol, if the shapes keep every rule."""
    for spec, shape in zip(signature.inputs, shapes):
        fixed = all(
            size == actual for size, actual in zip(spec.shape, shape) if isinstance(size, int)
        )
        if len(shape) != len(spec.shape) or not fixed:
            raise KilnError(f"input '{spec.name}' has shape {_spell(shape)}; expected {spec}.")
    values = {x.name: _solve(signature, x, shapes[x.input][x.axis]) for x in signature.symbols}

    def origins(expression: str) -> str:
        named = (x for x in signature.symbols if x.name in symbols_in(expression))
        return " and ".join(
            f"{x.name} = {values[x.name]} from {_place(signature, x)}" for x in named
        )

    for spec, shape in zip(signature.inputs, shapes):
        for axis, (size, actual) in enumerate(zip(spec.shape, shape)):
            if isinstance(size, str) and (expected := evaluate(size, values.__getitem__)) != actual:
                raise KilnError(
                    f"axis {axis} of input '{spec.name}' has size {actual}; expected {expected}, "
                    f"because it must equal {size}, with {origins(size)}."
                )
    for rule in signature.rules:
        try:
            holds = evaluate(rule.condition, values.__getitem__)
        except ZeroDivisionError:
            holds = 0 in values.values()  # Empty inputs leave nothing for the rule to be about.
        if not holds:
            line = f" at {rule.source}" if rule.source else ""
            raise KilnError(
                f"the model needs {rule.condition}{line}, but {origins(rule.condition)}."
            )
    return values


def _place(signature: Signature, symbol: Symbol) -> str:
    return f"axis {symbol.axis} of input '{signature.inputs[symbol.input].name}'"


def _solve(signature: Signature, symbol: Symbol, size: int) -> int:
    value, remainder = divmod(size - symbol.offset, symbol.scale)
    low, high = (
        x if x is None else x * symbol.scale + symbol.offset
        for x in (symbol.minimum, symbol.maximum)
    )
    if value < symbol.minimum or (symbol.maximum is not None and value > symbol.maximum):
        expected = f"at least {low}" if high is None else f"from {low} to {high}"
    elif remainder:
        expected = f"a multiple of {symbol.scale}" + (
            f", plus {symbol.offset}" if symbol.offset else ""
        )
    else:
        return value
    raise KilnError(f"{_place(signature, symbol)} has size {size}; expected {expected}.")
