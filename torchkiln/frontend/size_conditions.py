"""Conditions on dynamic sizes, as SymPy expressions."""

from typing import Any, NamedTuple

import sympy
import torch


class Condition(NamedTuple):
    holds: sympy.Basic
    source: str | None


def expression_of(value: Any) -> sympy.Basic:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.expr if is_symbolic else sympy.sympify(value)
