"""From export's SymPy expressions to our size expressions."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchkiln.common.signature import ShapeGuard, Symbol
from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import detect_fake_mode
from torchkiln.frontend.dtypes import all_nodes, tensors_of
from torchkiln.frontend.size_conditions import Condition, expression_of
from torchkiln.ir.locations import at_line
from torchkiln.ir.program import current_program
from torchkiln.ir.sizes import Shape, Size, parse_size
from torchkiln.ir.unbacked import LEAST, MOST_TERMS, new_size

_INFIX = {
    "Add": " + ",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Equality": " == ",
    "Unequality": " != ",
    "LessThan": " <= ",
    "StrictLessThan": " < ",
    "GreaterThan": " >= ",
    "StrictGreaterThan": " > ",
}
_CALLS = {
    "Abs": "abs",
    "And": "all",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    "Max": "max",
    "Min": "min",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "Or": "any",
    "RoundToInt": "round",
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "ceiling": "ceil",
    "floor": "floor",
}


class Inexpressible(Exception):
    """The expression needs a function that we lack, or a size that depends on data."""


class Symbols:
    """Names one program's symbols `s0`, `s1`, … its sizes that depend on values `u0`, …

    and the other results of `tensor.item()` `item0`, …
    """

    def __init__(self, examples: dict[str, int]) -> None:
        self._examples = examples
        self._names: dict[sympy.Symbol, str] = {}
        self._sums: list[dict[sympy.Symbol, sympy.Basic]] = []  # Each rewrites one term.
        self.found: list[Symbol] = []

    def find(
        self,
        program: ExportedProgram,
        inputs: list[torch.Tensor],
        dimensions: dict[tuple[int, int], Any],
    ) -> None:
        """Finds each symbol in the size of an input."""
        for position, tensor in enumerate(inputs):
            for axis, size in enumerate(tensor.shape):
                expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.S.Zero
                free = expression.free_symbols
                if len(free) != 1 or (symbol := min(free)) in self._names:
                    continue
                line = expression.as_poly(symbol)
                if line is None or line.degree() != 1:
                    continue
                scale, offset = map(int, line.all_coeffs())
                name = self._names[symbol] = f"s{len(self._examples)}"
                bounds = program.range_constraints.get(symbol)
                bounds = bounds or size.node.shape_env.var_to_range[symbol]
                # Export traces as if every size were 2 or more, and then accepts 0 and 1 too.
                declared = dimensions.get((position, axis))
                least = getattr(declared, "min", None) or 0
                asked = -((offset - least) // scale)
                low = max(asked if bounds.lower <= 2 else int(bounds.lower), 0)
                high = int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None
                example = ((size.node.hint or 2 * scale + offset) - offset) // scale
                self._examples[name] = example
                current_program().sizes.ranges[name] = low, high
                label = getattr(declared, "__name__", "")
                self.found.append(
                    Symbol(
                        name,
                        position,
                        axis,
                        scale,
                        offset,
                        low,
                        high,
                        example,
                        label if label.isidentifier() else None,
                    )
                )

    def find_unbacked(self, module: torch.fx.GraphModule) -> None:
        """Finds each symbol that is in the size of a tensor, and of no input."""
        for node in all_nodes(module):
            sizes = (x for tensor in tensors_of(node) for x in tensor.shape)
            free = {x for size in sizes for x in expression_of(size).free_symbols}
            for symbol in sorted(free - self._names.keys(), key=str):
                bounds = detect_fake_mode(tensors_of(node)).shape_env.var_to_range[symbol]
                low, high = (int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))
                line = at_line(frames.spell(frames.frame_of_node(node)))
                size = new_size(
                    f"the size that is found{line}", LEAST if low is None else low, high
                )
                self._names[symbol] = str(size)
            if node.target is torch.ops.aten.cat.default:
                for size in node.meta["val"].shape:
                    self._name_if_long(self._shortest(expression_of(size)))

    def _name_if_long(self, total: sympy.Basic) -> None:
        terms = [x for x in total.args if free_unbacked_symbols(x)]
        if total.is_Add and len(terms) > MOST_TERMS:
            self._names[whole := sympy.Dummy()] = str(new_size("the length of a concatenation"))
            self._sums.append({terms[0]: whole - (total - terms[0])})

    def _shortest(self, expression: sympy.Basic) -> sympy.Basic:
        for terms in self._sums if len(expression.free_symbols) > MOST_TERMS else ():
            expression = min(
                expression, expression.xreplace(terms), key=lambda x: len(x.free_symbols)
            )
        return expression

    def name_item(self, number: Any) -> str | None:
        """Names the result of `tensor.item()`.

        Returns None if it is a size, or equals something known.
        """
        expression = expression_of(number)
        if expression.is_Symbol and expression not in self._names:
            return self._names.setdefault(expression, f"item{len(self._names)}")
        return None

    def text(self, expression: sympy.Basic) -> str:
        kind, parts = type(expression).__name__, expression.args
        if expression in (sympy.true, sympy.false):
            return str(bool(expression))
        if expression.is_Number:
            return f"({int(expression) if expression.is_Integer else float(expression)!r})"
        if expression in self._names:
            return self._names[expression]
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt", "floor", "ceiling") and (
            ratio := _as_ratio(parts[0])
        ):
            top, bottom = map(self.text, ratio)
            return f"(-(-{top}//{bottom}))" if "eil" in kind else f"({top}//{bottom})"
        if kind in _INFIX:
            return f"({_INFIX[kind].join(map(self.text, parts))})"
        if kind in _CALLS:
            return f"{_CALLS[kind]}({', '.join(map(self.text, parts))})"
        if kind in ("Pow", "PowByNatural", "FloatPow") and parts[1].is_Number:
            return self._power(self.text(parts[0]), float(parts[1]))
        if kind == "Not":
            return f"({self.text(parts[0])} == False)"
        if kind == "Identity":
            return self.text(parts[0])
        raise Inexpressible(f"it needs {expression}")

    @staticmethod
    def _power(base: str, exponent: float) -> str:
        if exponent < 0:
            return f"(1/{Symbols._power(base, -exponent)})"
        if exponent == 0.5:
            return f"sqrt({base})"
        if exponent in range(1, 9):
            return f"({'*'.join([base] * int(exponent))})"
        raise Inexpressible(f"it raises a size to the power {exponent}")

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        expression = self._shortest(size.node.expr)
        if any(self._names.get(x, "item").startswith("item") for x in expression.free_symbols):
            raise Inexpressible("its result's size depends on the values in a tensor")
        try:
            return parse_size(self.text(expression))
        except (TypeError, ValueError):
            raise Inexpressible("it rounds a dynamic size times an inexact factor") from None

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def guards(self, conditions: Sequence[Condition]) -> list[ShapeGuard]:
        guards: dict[str, ShapeGuard] = {}
        for condition in conditions:
            if guard := self.guard(*condition):
                guards.setdefault(guard.condition, guard)
        return list(guards.values())

    def guard(self, condition: sympy.Basic, source: str | None) -> ShapeGuard | None:
        free = condition.free_symbols
        is_of_inputs = all(self._names.get(x, "").startswith("s") for x in free)
        return ShapeGuard(self.text(condition), source) if free and is_of_inputs else None


def _as_ratio(expression: sympy.Basic) -> tuple[sympy.Basic, sympy.Basic] | None:
    """Returns a float expression as a quotient of integers, where f64 computes it exactly
    enough.
    """
    kind, parts = type(expression).__name__, expression.args
    if kind == "IntTrueDiv":
        return parts
    if kind == "ToFloat":
        return parts[0], sympy.S.One
    if expression.is_Number:
        ratio = Fraction(float(expression))
        return sympy.Rational(ratio).as_numer_denom() if ratio.denominator <= 1 << 16 else None
    if kind in ("Mul", "FloatTrueDiv") and len(parts) == 2:
        left, right = map(_as_ratio, parts)
        if left and right:
            top, bottom = right if kind == "Mul" else right[::-1]
            return left[0] * top, left[1] * bottom
    return (expression, sympy.S.One) if expression.is_integer else None
