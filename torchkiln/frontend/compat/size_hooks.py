"""Hooks that record what a model asks about its dynamic sizes, which export does not report.

Export's guards cannot tell the model's branches from PyTorch's own. They also leave out what an
earlier guard implies, and what holds for every size but zero.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchkiln.frontend import frames
from torchkiln.frontend.size_conditions import Condition, expression_of

_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le}
_RELATIONS |= {"gt": sympy.Gt, "ge": sympy.Ge}


def _remembering(name: str) -> Callable[..., Any]:
    """Wraps a comparison of `SymInt` so that it keeps the question as it was put.

    SymPy would decide at once that a size is not zero.
    """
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


@contextlib.contextmanager
def noting_guard_lines() -> Iterator[list[str]]:
    """Collects the lines at which export adds guards.

    Its errors do not say which restricted a size.
    """
    lines: list[str] = []
    original = ShapeEnv._log_guard

    def record(env: ShapeEnv, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        if line := frames.spell(frames.current_frame()):
            pinned = getattr(guard, "is_Equality", False) and len(guard.free_symbols) == 1
            lines.insert(0 if pinned and guard.lhs.is_Symbol else len(lines), line)
        original(env, prefix, guard, *args, **kwargs)

    ShapeEnv._log_guard = record
    try:
        yield lines
    finally:
        ShapeEnv._log_guard = original
