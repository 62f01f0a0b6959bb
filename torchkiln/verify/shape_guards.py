"""Deciding which of tracing's assumptions about sizes become shape guards.

Most that exclude only 0 and 1 are there to choose strides, which never reach our IR. The others of
that form are tested: the traced graph runs beside the model at the sizes that they exclude. Every
other assumption becomes a guard.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import ValueRanges, bound_sympy, int_oo
from torchkiln.frontend.decompose.aliasing import aliasing_conditions
from torchkiln.frontend.size_conditions import Condition, expression_of
from torchkiln.verify.graph_interpreter import SQUEEZES
from torchkiln.verify.random_inputs import redrawn, resized
from torchkiln.verify.reference import Reference, arrays_in
from torchkiln.verify.tolerance import all_agree

# PyTorch's code that only lays tensors out in memory.
_LAYOUT_FILES = ("_subclasses/fake_tensor.py", "_subclasses/meta_utils.py")
_LAYOUT_WORDS = ("contiguous", "stride", "memory_format", "non_overlapping", "physical_perm")
# Its Python that decides what is computed, unless the function's name says otherwise.
_COMPUTING_FOLDERS = ("torch/_decomp/", "torch/_meta_registrations.py", "torch/_refs/nn/")
_SCALES = (1, 1e6, 1e-6)  # Of the values in a trial, since a branch may clamp or add a little.

Sizes = dict[sympy.Symbol, int]
_log = logging.getLogger("torchkiln")


def constrain_sizes(reference: Reference, branches: Sequence[Condition]) -> None:
    """Sets the reference's `conditions`, and the axes that must be `nonempty`."""
    sizes = [size for tensor in _inputs(reference.program) for size in tensor.shape]
    env = next((x.node.shape_env for x in sizes if isinstance(x, torch.SymInt)), None)
    if env is None:
        return
    doubtful = [*branches, *_squeezes(reference.exported)]
    certain = list(aliasing_conditions(reference.exported))
    for guard in env.guards:
        frame = guard.sloc.framework_loc
        file, function = (
            getattr(frame, "filename", "").replace("\\", "/"),
            getattr(frame, "name", ""),
        )
        if file.endswith(_LAYOUT_FILES) or any(word in function for word in _LAYOUT_WORDS):
            continue
        line = frames.spell(frames.innermost([(file, frame.lineno)])) if file else None
        condition = Condition(guard.expr, line)
        if any(folder in file for folder in _COMPUTING_FOLDERS):
            doubtful.append(condition)
        elif not _only_avoids_one(env.replace(guard.expr)):
            certain.append(condition)
    certain = [_replaced(x, env) for x in certain]
    trials = _Trials(reference, env, certain)
    kept = [trials.needed(_replaced(x, env)) for x in dict.fromkeys(doubtful)]
    reference.conditions = [*filter(None, kept), *certain]
    if reference.example is not None:
        reference.nonempty = set(trials.nonempty_axes(env))


def _inputs(program: ExportedProgram) -> list[torch.Tensor]:
    names = set(program.graph_signature.user_inputs)
    values = (
        x.meta.get("val") for x in program.graph.find_nodes(op="placeholder") if x.name in names
    )
    return [value for value in values if isinstance(value, torch.Tensor)]


def _replaced(condition: Condition, env: Any) -> Condition:
    """Rewrites a condition in the symbols that tracing ended with."""
    holds = condition.holds
    if not holds.is_Relational:
        return condition._replace(holds=env.replace(holds))
    return condition._replace(holds=type(holds)(*map(env.replace, holds.args), evaluate=False))


def _squeezes(program: ExportedProgram) -> Iterator[Condition]:
    """Yields a guard for each dynamic axis that `squeeze` would remove at size 1.

    Export makes none.
    """
    for node in program.graph.nodes:
        if node.target in SQUEEZES and (shape := node.args[0].meta["val"].shape):
            named = (
                node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
            )
            for size in (shape[axis] for axis in ([named] if isinstance(named, int) else named)):
                if isinstance(size, torch.SymInt):
                    line = frames.spell(frames.frame_of_node(node))
                    yield Condition(sympy.Ne(size.node.expr, 1), line)


def _holds_from(least: int, condition: sympy.Basic) -> bool:
    """Returns whether it is proved for all sizes from `least` up."""
    ranges = dict.fromkeys(condition.free_symbols, ValueRanges(least, int_oo))
    if condition.is_Relational and (gap := sympy.expand(condition.lhs - condition.rhs)).is_number:
        return bool(type(condition)(gap, 0))
    try:
        return bound_sympy(condition, ranges).lower is sympy.true
    except (KeyError, NotImplementedError, AssertionError, TypeError):
        return False


def _only_avoids_one(condition: sympy.Basic) -> bool:
    """Returns whether it says no more than that some size, given or derived, is not 0 or 1."""
    if isinstance(condition, sympy.Or) and any(map(_only_avoids_one, condition.args)):
        return True
    if condition.is_Relational:
        canonical = condition.reversed if condition.lhs.is_Number else condition
        if (canonical.rel_op, canonical.rhs) in {("!=", 0), ("!=", 1), (">", 1), (">=", 2)}:
            return True
    return _holds_from(2, condition)


def _are_met(guards: Sequence[sympy.Basic], sizes: Sizes) -> bool:
    try:
        return all(guard.xreplace(sizes) != sympy.false for guard in guards)
    except (ZeroDivisionError, AssertionError):  # PyTorch's remainder refuses a negative size.
        return False


class _Trials:
    def __init__(self, reference: Reference, env: Any, guards: Sequence[Condition]) -> None:
        self._reference, self._guards = reference, list(dict.fromkeys(x.holds for x in guards))
        self._shapes = [tensor.shape for tensor in _inputs(reference.program)]
        sizes = [
            x.node.expr for shape in self._shapes for x in shape if isinstance(x, torch.SymInt)
        ]
        symbols = {symbol for size in sizes for symbol in size.free_symbols}
        self._example = {x: int(env.backed_var_to_val[x]) for x in symbols}
        self._outcomes: dict[frozenset[Any], bool] = {}

    def needed(self, condition: Condition) -> Condition | None:
        """Returns what must be kept of a condition, or None if the graph is right without it."""
        symbols = sorted(condition.holds.free_symbols, key=str)
        if (
            not symbols
            or not set(symbols) <= self._example.keys()
            or _holds_from(0, condition.holds)
        ):
            return None
        if self._reference.example is None or not _holds_from(2, condition.holds):
            return condition
        if not self._agree_without(condition, symbols, 1):
            return condition
        if not self._agree_without(condition, symbols, 0):
            return condition._replace(holds=sympy.Gt(sympy.Mul(*symbols), 0, evaluate=False))
        return None

    def nonempty_axes(self, env: Any) -> Iterator[tuple[int, int]]:
        """Yields the axes at whose size 0 the model fails, or computes something else than was
        traced.
        """
        reference, declared = self._reference, self._reference.source.dimensions()
        guards = [x.holds for x in reference.conditions]
        for position, shape in enumerate(self._shapes):
            for axis, size in enumerate(shape):
                symbol, asked = expression_of(size), declared.get((position, axis))
                if not symbol.is_Symbol or getattr(asked, "min", None):
                    continue
                sizes = self._moved(self._example, [symbol], 0)
                if env.var_to_range[symbol].lower not in (0, 2) or not _are_met(guards, sizes):
                    continue
                inputs = next(self._draws(sizes))
                if not (reference.source.declares_ranges and reference.accepts(inputs)):
                    yield position, axis
                elif not reference.trial(inputs, partial(self._agree_on, inputs)):
                    _log.warning(
                        "torchkiln: axis %d of input %d cannot be empty: the model then computes "
                        "something else than PyTorch traced.",
                        axis,
                        position,
                    )
                    yield position, axis

    def _agree_without(self, condition: Condition, symbols: list[sympy.Symbol], size: int) -> bool:
        """Tests the graph with each symbol at `size`, and with all of them, as the others vary."""
        example = self._example
        varied = [{x: n + 2 for x, n in example.items()}, *(example | {x: 1} for x in example)]
        choices = [*([x] for x in symbols), symbols]
        for others, chosen in itertools.product([example, *(varied if size else ())], choices):
            sizes = self._moved(others, chosen, size)
            if condition.holds.xreplace(sizes) == sympy.true or self._agree(sizes):
                continue
            # Sizes that fail by themselves, as a mask's own batch size may, say nothing of it.
            if others is example or self._agree(others):
                return False
        return True

    def _moved(self, sizes: Sizes, symbols: list[sympy.Symbol], size: int) -> Sizes:
        """Sets symbols to `size`.

        One that guards tie to them, as a mask's length to its ids', moves too.
        """
        alone = sizes | dict.fromkeys(symbols, size)
        equal = [x for x in sizes if any(sizes[x] == sizes[y] for y in symbols)]
        choices = (alone | dict.fromkeys(more, size) for more in [[], *([x] for x in equal), equal])
        return next((x for x in choices if _are_met(self._guards, x)), alone)

    def _agree(self, sizes: Sizes) -> bool:
        """Returns whether the graph and the model both accept these sizes, and agree on them."""
        if (key := frozenset(sizes.items())) not in self._outcomes:
            trial = self._reference.trial
            outcomes = (trial(x, partial(self._agree_on, x)) for x in self._draws(sizes))
            self._outcomes[key] = False
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):  # No such shapes.
                self._outcomes[key] = all(outcomes)
        return self._outcomes[key]

    def _draws(self, sizes: Sizes) -> Iterator[list[np.ndarray]]:
        def known(size: Any) -> int:
            return (
                max(int(size.node.expr.xreplace(sizes)), 0)
                if isinstance(size, torch.SymInt)
                else size
            )

        pairs = zip(self._reference.example or (), self._shapes)
        repair = self._reference.source.repair
        arrays = repair([resized(array, [*map(known, shape)]) for array, shape in pairs])
        yield arrays
        has_floats = any(array.size and array.dtype.kind not in "biu" for array in arrays)
        for seed, scale in enumerate(_SCALES if has_floats else _SCALES[:1]):
            drawn = repair(redrawn(arrays, seed, scale))
            if self._reference.accepts(drawn):
                yield drawn

    def _agree_on(self, inputs: list[np.ndarray]) -> bool:
        reference = self._reference
        traced = reference.run_graph(inputs)
        results = reference.results(inputs)
        eager = arrays_in(results) + reference.changed_state()
        limits = [*reference.tolerances, *[max(reference.tolerances, default=0)] * len(eager)]
        return (
            [x.dtype for x in traced] == [x.dtype for x in eager]
            and reference.has_traced_constants(results)
            and all_agree(traced, eager, limits)
        )
