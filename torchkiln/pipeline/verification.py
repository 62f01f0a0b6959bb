"""Comparing a new module with eager PyTorch."""

import contextlib
import math
import sys
import time
from collections.abc import Sequence

import numpy as np

from torchkiln.common.dtypes import dtype_of
from torchkiln.common.errors import KilnError, MismatchError, UnavailableError, summarize
from torchkiln.common.options import Options
from torchkiln.frontend.draws import redrawn, resized
from torchkiln.frontend.reference import Reference
from torchkiln.pipeline.judging import is_rounding
from torchkiln.pipeline.tracing import Traced
from torchkiln.pipeline.trial_sizes import Sizes, essential_sizes, further_sizes, shapes_at
from torchkiln.runtime import samples
from torchkiln.runtime.agreement import INT8_WEIGHTS_TOLERANCE, error_of
from torchkiln.runtime.arguments import as_array
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.runtime.shapes import bind_symbols

Arrays = list[np.ndarray]

_STATEFUL_CALLS = 3
_DRAWS = 3  # Tries at other values that the model accepts.
_SHARE_OF_A_COMPILE = 1 / 5  # After this, no further size is tried.
_F16_REMEDY = " A value may be past f16's largest, 65504. Use bf16, or no precision."


class Disagreement(MismatchError):
    """With the call that shows it."""

    def __init__(
        self, message: str, entry_point: str, inputs: Sequence[np.ndarray], tolerance: float
    ) -> None:
        super().__init__(message)
        self.entry_point, self.inputs, self.tolerance = entry_point, inputs, tolerance


class _Comparison:
    def __init__(self, module: Module, name: str, reference: Reference, options: Options) -> None:
        self.module, self.reference, self.entry = module, reference, entry_of(module, name)
        self.signature = self.entry.signature
        # What rounding the weights costs is for the user to judge.
        self.only_reports = bool(options.roundings)
        self.tolerances = [
            INT8_WEIGHTS_TOLERANCE if self.only_reports else x for x in reference.tolerances
        ]
        self.remedy = _F16_REMEDY if options.precision == "f16" else ""
        self.worst, self.calls = 0.0, 0

    def eager(self, inputs: Sequence[np.ndarray], calls: int, *, f64: bool = False) -> list[Arrays]:
        """The results of up to `calls` calls in a row. A later one may find a cache full."""
        results: list[Arrays] = []
        with self.reference.restoring_state():
            for _ in range(calls):
                try:
                    results.append(self.reference.run(inputs, f64=f64))
                except Exception:
                    if not results:
                        raise
                    break
        return results

    def eager_if_valid(self, inputs: Arrays) -> list[Arrays]:
        try:
            return self.eager(inputs, 1)
        except Exception:
            return []

    def compare(self, inputs: Arrays, expected: list[Arrays]) -> tuple[Arrays, list[float]]:
        """Returns what a replay of the first call should give, and within what limits."""
        self.module.reset()
        calls = [
            [
                self._judge(inputs, call, position, *pair)
                for position, pair in enumerate(zip(self.entry.run(inputs)[0], wanted, strict=True))
            ]
            for call, wanted in enumerate(expected)
        ]
        self.calls += len(calls)
        return [result for result, _ in calls[0]], [limit for _, limit in calls[0]]

    def _judge(
        self, inputs: Arrays, call: int, position: int, ours: np.ndarray, theirs: np.ndarray
    ) -> tuple[np.ndarray, float]:
        tolerance = self.tolerances[position]
        # TOSA has no 64-bit integers, and its signature says so.
        narrowed = (ours.dtype, theirs.dtype) == (np.int32, np.int64) and self.reference.is_narrowed
        if ours.dtype != theirs.dtype and not narrowed:
            raise self._disagreement(
                inputs, call, position, f"in dtype: {ours.dtype} for {theirs.dtype}"
            )
        if self.only_reports and not dtype_of(theirs).is_float:
            return ours, tolerance
        error = error_of(ours, theirs, self.reference.is_quantized)
        limit = sys.float_info.max if self.only_reports else tolerance
        if error > limit and not self._is_rounding(inputs, call, position, ours, theirs):
            amount = f"by {error:.2g} (the limit is {tolerance:g})"
            raise self._disagreement(
                inputs, call, position, amount if math.isfinite(error) else "in exact values"
            )
        if not math.isfinite(
            error
        ):  # No limit would admit eager's result, and f64 sides with ours.
            return ours, tolerance
        self.worst = max(self.worst, error)
        return theirs, tolerance if error <= tolerance else 2 * error

    def _is_rounding(
        self, inputs: Arrays, call: int, position: int, ours: np.ndarray, theirs: np.ndarray
    ) -> bool:
        try:
            exact = self.eager(inputs, call + 1, f64=True)[call][position]
        except Exception:
            return False
        return is_rounding(ours, theirs, exact, self.tolerances[position])

    def _disagreement(self, inputs: Arrays, call: int, position: int, amount: str) -> Disagreement:
        name = samples.result_names(self.signature)[position]
        shapes = ", ".join("x".join(map(str, array.shape)) or "scalar" for array in inputs)
        turn = f", at call {call + 1}" if call else ""
        return Disagreement(
            f"'{name}' of {self.signature.name} differs from eager {amount}, for inputs "
            f"{shapes}{turn}.{self.remedy}",
            self.signature.name,
            inputs,
            self.tolerances[position],
        )

    def on_other_values(self, example: Arrays, expected: Arrays) -> Arrays:
        """Returns the inputs to resize: the new ones, if the model takes them."""
        doubt = None
        for seed in range(_DRAWS if any(array.size for array in example) else 0):
            drawn = redrawn(example, seed)
            results = self.eager_if_valid(drawn)
            if not results or not all(map(_is_as_finite, results[0], expected)):
                continue
            try:
                self.compare(drawn, results)
                return drawn
            except Disagreement as found:
                # One draw may land on a tie or a step, where rounding decides. Two do not.
                if doubt:
                    raise
                doubt = found
        return example

    def on_other_sizes(self, inputs: Arrays, example: Arrays, deadline: float) -> None:
        signature = self.signature
        first = bind_symbols(signature, [array.shape for array in example])
        tried = [first]
        for is_essential in (True, False):
            for sizes in (essential_sizes if is_essential else further_sizes)(signature, first):
                if not is_essential and time.monotonic() > deadline:
                    return
                if sizes not in tried:
                    tried.append(sizes)
                    self._at(sizes, inputs, example)

    def _at(self, sizes: Sizes, *choices: Arrays) -> None:
        shapes, empty = shapes_at(self.signature, sizes), [x for x in sizes if sizes[x] == 0]
        doubt = None
        for values in choices:
            inputs = list(map(resized, values, shapes))
            try:
                # Repeated values, or this size, may be no valid input for the model.
                if expected := self.eager_if_valid(inputs):
                    self.compare(inputs, expected)
                    return
            except Disagreement as found:
                if doubt and not empty:
                    raise
                doubt = found
            except KilnError:
                # A device may refuse empty tensors, and eager may skip an op that cannot run.
                if not empty and self.reference.graph_accepts(inputs):
                    raise
                return
        if doubt and not empty:
            raise doubt
        for symbol in self.signature.symbols:  # Eager refuses them, or takes another path.
            symbol.minimum = 1 if symbol.name in empty else symbol.minimum
        self.entry.forget_plans()


def _is_as_finite(result: np.ndarray, usual: np.ndarray) -> bool:
    return not dtype_of(usual).is_float or bool(
        np.isfinite(result).all() >= np.isfinite(usual).all()
    )


def verify(module: Module, traced: Traced, options: Options) -> bool:
    """Raise if the module disagrees with eager. Records the outcome, and samples, in the module.

    Returns False if this machine cannot run the module.
    """
    archive, now = engine_of(module).archive, time.monotonic()
    deadline = now + (now - traced.started) * _SHARE_OF_A_COMPILE
    outcome = archive.metadata.verification = {
        "status": "unverified",
        "reason": "verification was turned off",
    }
    worst, calls, runs_here = 0.0, 0, True
    chain: list[tuple[Reference, Arrays]] = []
    for name, reference in traced.references.items():
        if reference.example is None:
            outcome["reason"] = "the exported program holds no example inputs"
            return True
        if not (options.verify or options.samples):
            return True
        comparison = _Comparison(module, name, reference, options)
        example = _example(comparison, reference.example)
        try:
            repeats = _STATEFUL_CALLS if comparison.signature.changed_state else 1
            expected = comparison.eager(example, repeats)
        except Exception as error:
            if not options.verify:
                continue
            raise KilnError(
                f"the model fails in eager PyTorch on the example inputs: {summarize(error)}"
            ) from error
        results, limits = expected[0], comparison.tolerances
        try:
            if options.verify:
                results, limits = comparison.compare(example, expected)
                drawn = comparison.on_other_values(example, expected[0])
                comparison.on_other_sizes(drawn, example, deadline)
        except UnavailableError as error:
            outcome["reason"], runs_here = str(error), False
        chain = (
            [*chain, (reference, example)] if reference.source.follows else [(reference, example)]
        )
        if options.samples:
            results, follows = (_after(chain), True) if chain[1:] else (results, False)
            samples.record(
                archive,
                comparison.signature,
                example,
                results,
                limits,
                reference.is_quantized,
                follows,
            )
        worst, calls = max(worst, comparison.worst), calls + comparison.calls
    module.reset()
    if calls:
        archive.metadata.verification = {"status": "verified", "error": worst, "calls": calls}
        if device := engine_of(module).device_name():
            archive.metadata.verification["device"] = device
    archive.metadata.verification |= options.roundings
    return runs_here


def _after(chain: Sequence[tuple[Reference, Arrays]]) -> Arrays:
    """Eager's results for the last of these calls."""
    with contextlib.ExitStack() as stack:
        for reference, inputs in chain:
            stack.enter_context(reference.restoring_state())
            results = reference.run(inputs)
    return results


def _example(comparison: _Comparison, given: Arrays) -> Arrays:
    specs = comparison.signature.inputs
    if len(given) != len(specs):
        raise KilnError(f"got {len(given)} example tensors, but the program takes {len(specs)}.")
    return [as_array(array, spec) for array, spec in zip(given, specs)]
