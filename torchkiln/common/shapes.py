"""Checking a call's shapes against the guards that the module was compiled under."""

from collections.abc import Iterable, Mapping, Sequence

from torchkiln.common.errors import KilnError
from torchkiln.common.expressions import evaluate, renamed, symbols_in
from torchkiln.common.signature import ShapeGuard, Signature, Symbol, TensorSpec


def _spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def describe_size(signature: Signature, input: int, axis: int) -> str:
    """Names a size for messages: by its `Dim` if it has one, and otherwise as Python would."""
    named = (x.label for x in signature.symbols if (x.input, x.axis) == (input, axis))
    return next(named, None) or f"{signature.inputs[input].name}.shape[{axis}]"


def in_users_terms(signature: Signature, expression: str) -> str:
    sizes = {
        x.name: (describe_size(signature, x.input, x.axis), x.scale, x.offset)
        for x in signature.symbols
    }
    return renamed(expression, sizes)


def describe_guard(signature: Signature, guard: ShapeGuard) -> str:
    line = f" at {guard.source}" if guard.source else ""
    return f"the model needs {in_users_terms(signature, guard.condition)}{line}"


def _origins(signature: Signature, expression: str, values: Mapping[str, int]) -> str:
    def origin(symbol: Symbol) -> str:
        name = describe_size(signature, symbol.input, symbol.axis)
        place = f" ({_place(signature, symbol)})" if symbol.label else ""
        return f"{name}{place} is {values[symbol.name] * symbol.scale + symbol.offset}"

    return " and ".join(origin(x) for x in signature.symbols if x.name in symbols_in(expression))


def bind_symbols(signature: Signature, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Returns the value of each size symbol. Raises if the shapes break a guard."""
    for spec, shape in zip(signature.inputs, shapes):
        fixed = all(
            size == actual for size, actual in zip(spec.shape, shape) if isinstance(size, int)
        )
        if len(shape) != len(spec.shape) or not fixed:
            raise KilnError(f"input '{spec.name}' has shape {_spell(shape)}; expected {spec}.")
    values = {x.name: _solve(signature, x, shapes[x.input][x.axis]) for x in signature.symbols}
    # Before the ranges, which a guard may have narrowed: only the guard knows its line.
    _check_rules(signature, [guard for guard in signature.rules if guard.source], values)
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
    _check_rules(signature, [guard for guard in signature.rules if not guard.source], values)
    return values


def _check_rules(
    signature: Signature, guards: Sequence[ShapeGuard], values: Mapping[str, int]
) -> None:
    for guard in guards:
        try:
            holds = evaluate(guard.condition, values.__getitem__)
        except ZeroDivisionError:
            holds = 0 in values.values()  # Empty inputs leave nothing for the guard to be about.
        if not holds:
            found = _origins(signature, guard.condition, values)
            raise KilnError(f"{describe_guard(signature, guard)}, but {found}.")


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


def shapes_of(specs: Iterable[TensorSpec], symbols: Mapping[str, int]) -> list[list[int]]:
    return [[evaluate(str(size), symbols.__getitem__) for size in spec.shape] for spec in specs]
