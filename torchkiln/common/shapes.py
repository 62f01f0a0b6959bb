"""Checking a call's shapes against the rules that the module was compiled under."""

from collections.abc import Mapping, Sequence

from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import evaluate, renamed, symbols_in
from torchkiln.common.signature import Rule, Signature, Symbol


def _spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def describe_size(signature: Signature, input: int, axis: int) -> str:
    """By the name of its `Dim` if it has one, and as Python would if not."""
    named = (x.label for x in signature.symbols if (x.input, x.axis) == (input, axis))
    return next(named, None) or f"{signature.inputs[input].name}.shape[{axis}]"


def in_users_terms(signature: Signature, expression: str) -> str:
    sizes = {
        x.name: (describe_size(signature, x.input, x.axis), x.scale, x.offset)
        for x in signature.symbols
    }
    return renamed(expression, sizes)


def describe_rule(signature: Signature, rule: Rule) -> str:
    line = f" at {rule.source}" if rule.source else ""
    return f"the model needs {in_users_terms(signature, rule.condition)}{line}"


def _origins(signature: Signature, expression: str, values: Mapping[str, int]) -> str:
    def origin(symbol: Symbol) -> str:
        name = describe_size(signature, symbol.input, symbol.axis)
        place = f" ({_place(signature, symbol)})" if symbol.label else ""
        return f"{name}{place} is {values[symbol.name] * symbol.scale + symbol.offset}"

    return " and ".join(origin(x) for x in signature.symbols if x.name in symbols_in(expression))


def bind_symbols(signature: Signature, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The value of each size symbol, if the shapes keep every rule."""
    for spec, shape in zip(signature.inputs, shapes):
        fixed = all(
            size == actual for size, actual in zip(spec.shape, shape) if isinstance(size, int)
        )
        if len(shape) != len(spec.shape) or not fixed:
            raise KilnError(f"input '{spec.name}' has shape {_spell(shape)}; expected {spec}.")
    values = {x.name: _solve(signature, x, shapes[x.input][x.axis]) for x in signature.symbols}
    # Before the ranges, which a rule may have narrowed: only the rule knows its line.
    _check_rules(signature, [rule for rule in signature.rules if rule.source], values)
    for symbol in signature.symbols:
        _check_range(signature, symbol, values[symbol.name])
    for spec, shape in zip(signature.inputs, shapes):
        for axis, (size, actual) in enumerate(zip(spec.shape, shape)):
            if isinstance(size, str) and (expected := evaluate(size, values.__getitem__)) != actual:
                raise KilnError(
                    f"axis {axis} of input '{spec.name}' has size {actual}; expected {expected}, "
                    f"because it must equal {in_users_terms(signature, size)}, and "
                    f"{_origins(signature, size, values)}."
                )
    _check_rules(signature, [rule for rule in signature.rules if not rule.source], values)
    return values


def _check_rules(signature: Signature, rules: Sequence[Rule], values: Mapping[str, int]) -> None:
    for rule in rules:
        try:
            holds = evaluate(rule.condition, values.__getitem__)
        except ZeroDivisionError:
            holds = 0 in values.values()  # Empty inputs leave nothing for the rule to be about.
        if not holds:
            found = _origins(signature, rule.condition, values)
            raise KilnError(f"{describe_rule(signature, rule)}, but {found}.")


def _place(signature: Signature, symbol: Symbol) -> str:
    return f"axis {symbol.axis} of input '{signature.inputs[symbol.input].name}'"


def _solve(signature: Signature, symbol: Symbol, size: int) -> int:
    value, remainder = divmod(size - symbol.offset, symbol.scale)
    if remainder:
        plus = f", plus {symbol.offset}" if symbol.offset else ""
        expected = f"a multiple of {symbol.scale}{plus}"
        raise KilnError(f"{_place(signature, symbol)} has size {size}; expected {expected}.")
    return value


def _check_range(signature: Signature, symbol: Symbol, value: int) -> None:
    if value < symbol.minimum or (symbol.maximum is not None and value > symbol.maximum):
        size, expected = value * symbol.scale + symbol.offset, describe_range(symbol)
        raise KilnError(f"{_place(signature, symbol)} has size {size}; expected {expected}.")


def describe_range(symbol: Symbol) -> str:
    low, high = symbol.extents
    return f"at least {low}" if high is None else f"from {low} to {high}"
