"""Noting each time that the model's own Python asks something of a dynamic size.

Export's guards cannot tell these from its own, and it leaves out what an earlier guard implies or
what holds for every size but zero.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch

from torchkiln.frontend import frames

_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le}
_RELATIONS |= {"gt": sympy.Gt, "ge": sympy.Ge}


class Condition(NamedTuple):
    holds: sympy.Basic
    source: str | None


def expression_of(value: Any) -> sympy.Basic:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.expr if is_symbolic else sympy.sympify(value)


def _remembering(name: str) -> Callable[..., Any]:
    """SymPy decides at once that a size is not zero, so keep the question as it was put."""
    original = getattr(torch.SymInt, f"__{name}__")

    def compare(left: Any, right: Any) -> Any:
        answer = original(left, right)
        if isinstance(answer, torch.SymBool) and isinstance(right, int | torch.SymInt):
            answer.asked = (name, expression_of(left), expression_of(right))
        return answer

    return compare


def _negated(name: str) -> str:
    return {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}[name]


@contextlib.contextmanager
def noting_branches() -> Iterator[list[Condition]]:
    found: list[Condition] = []
    original, thread = torch.SymBool.__bool__, threading.get_ident()

    def decide(question: Any) -> bool:
        answer, caller = original(question), sys._getframe(1)
        if caller.f_code is torch.SymInt.__bool__.__code__ and caller.f_back:
            caller = caller.f_back
        if threading.get_ident() == thread and frames.is_models(caller.f_code.co_filename):
            holds = question.node.expr if answer else sympy.Not(question.node.expr)
            if asked := getattr(question, "asked", None):
                name, left, right = asked
                holds = _RELATIONS[name if answer else _negated(name)](left, right, evaluate=False)
            found.append(Condition(holds, frames.spell(frames.current_frame(caller))))
        return answer

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(torch.SymBool, "__bool__", decide))
        for name in _RELATIONS:
            patches.enter_context(
                mock.patch.object(torch.SymInt, f"__{name}__", _remembering(name))
            )
        yield found
