"""Size expressions: Python arithmetic on symbols, such as `(s0 + 1)//2`, read without `eval`."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Functions = Mapping[str, Callable[..., Any]]

NUMBER_FUNCTIONS: Functions = {
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "max": max,
    "min": min,
    "round": round,
    "sqrt": math.sqrt,
    "trunc": math.trunc,
    "all": lambda *parts: all(parts),
    "any": lambda *parts: any(parts),
}

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


@functools.lru_cache(maxsize=4096)
def symbols_in(text: str) -> frozenset[str]:
    names = (node.id for node in ast.walk(_parse(text)) if isinstance(node, ast.Name))
    return frozenset(names) - NUMBER_FUNCTIONS.keys()


def evaluate(
    text: str, symbol: Callable[[str], Any], functions: Functions = NUMBER_FUNCTIONS
) -> Any:
    """Evaluates over whatever `symbol` returns: numbers, or objects that overload arithmetic.

    `functions` may also override an operator, by its name in the `operator` module.
    """

    def apply(op: ast.AST, *operands: ast.expr) -> Any:
        default = _OPERATORS[type(op)]
        return functions.get(default.__name__, default)(*map(visit, operands))

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name):
                return symbol(name)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return apply(op, left, right)
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return apply(sign, operand)
            case ast.Call(ast.Name(id=name), arguments, []) if name in functions:
                return functions[name](*map(visit, arguments))
        raise ValueError(f"not a size expression: {text}")

    return visit(_parse(text))


def renamed(text: str, sizes: Mapping[str, tuple[str, int, int]]) -> str:
    """Rewrites an expression for messages, with each symbol replaced by the name of its size.

    Such a size is a scale times the symbol, plus an offset.
    """

    class Rename(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            name, scale, offset = sizes.get(node.id, (node.id, 1, 0))
            size: ast.expr = ast.Name(name)
            size = ast.BinOp(size, ast.Sub(), ast.Constant(offset)) if offset else size
            return ast.BinOp(size, ast.FloorDiv(), ast.Constant(scale)) if scale != 1 else size

        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            self.generic_visit(node)
            if not isinstance(node.op, ast.Add):
                return node
            # SymPy writes n - 1 as -1 + n.
            first = node.left.operand if isinstance(node.left, ast.UnaryOp) else node.left
            pair = (node.right, node.left)
            left, right = pair if isinstance(first, ast.Constant) else pair[::-1]
            if isinstance(right, ast.UnaryOp):
                return ast.BinOp(left, ast.Sub(), right.operand)
            return ast.BinOp(left, ast.Add(), right)

    return ast.unparse(Rename().visit(_as_bound(ast.parse(text.strip(), mode="eval").body)))


def _as_bound(guard: ast.expr) -> ast.expr:
    """Rewrites `min(512, n) == n`, which a slice of a table leaves, as `n <= 512`."""
    match guard:
        case ast.Compare(
            ast.Call(ast.Name("min" | "max" as name), [a, b]), [ast.Eq()], [size]
        ) | ast.Compare(size, [ast.Eq()], [ast.Call(ast.Name("min" | "max" as name), [a, b])]):
            for own, bound in ((a, b), (b, a)):
                if ast.dump(own) == ast.dump(size):
                    return ast.Compare(size, [ast.LtE() if name == "min" else ast.GtE()], [bound])
    return guard
