"""Comparing a new module with eager PyTorch."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import dtype_of
from torchkiln.common.errors import KilnError, MismatchError, UnavailableError, summarize
from torchkiln.common.expressions import evaluate
from torchkiln.common.options import Options
from torchkiln.common.signature import Signature
from torchkiln.frontend.reference import Reference
from torchkiln.pipeline.tracing import Traced
from torchkiln.runtime import samples
from torchkiln.runtime.agreement import (
    INT8_WEIGHTS_TOLERANCE,
    QUANTIZED_TOLERANCE,
    error_of,
    tolerance_for,
)
from torchkiln.runtime.arguments import as_array
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.runtime.shapes import bind_symbols

_STATEFUL_CALLS = 3
# Where f64 settles a doubt, we may be this many times further from it than eager is.
_SLACK = 4
_MOST_CANDIDATES = 64
_F16_REMEDY = " A value may be past f16's largest, 65504. Use bf16, or no precision."


class Disagreement(MismatchError):
    """With the call that shows it."""

    def __init__(
        self, message: str, entry_point: str, inputs: Sequence[np.ndarray], tolerance: float
    ) -> None:
        super().__init__(message)
        self.entry_point, self.inputs, self.tolerance = entry_point, inputs, tolerance


def is_rounding(ours: np.ndarray, eager: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
    """Whether eager itself is about as far from the f64 result."""
    error = error_of(ours, exact)
    return math.isfinite(error) and error <= max(tolerance, _SLACK * error_of(eager, exact))


def other_sizes(signature: Signature, example: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """The example, cut to the smallest allowed sizes and repeated to larger, odd ones."""
    first = bind_symbols(signature, [array.shape for array in example])
    smaller = (
        {x.name: min(max(x.minimum, 1) + n, first[x.name]) for x in signature.symbols}
        for n in itertools.count()
    )
    larger = (
        {
            x.name: min(first[x.name] + n + i * stagger, x.maximum or math.inf)
            for i, x in enumerate(signature.symbols)
        }
        for n in itertools.count(1)
        for stagger in (1, 0)  # Unequal sizes show more, but rules may tie them.
    )
    searches: list[Iterator[dict[str, Any]]] = [smaller, larger] if signature.symbols else []
    for candidates in searches:
        for values in itertools.islice(candidates, _MOST_CANDIDATES):
            shapes = [
                [evaluate(str(size), values.__getitem__) for size in x.shape]
                for x in signature.inputs
            ]
            with contextlib.suppress(KilnError):
                if bind_symbols(signature, shapes) != first:
                    yield [_resized(array, shape) for array, shape in zip(example, shapes)]
                break


def _resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Repeats the example's own values, which are valid ones for the model."""
    if not array.size or not shape:
        return np.resize(array, shape)
    return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape)))]


class _Comparison:
    def __init__(self, module: Module, name: str, reference: Reference, options: Options) -> None:
        self.module, self.reference, self.entry = module, reference, entry_of(module, name)
        self.signature = self.entry.signature
        self.tolerance = (
            QUANTIZED_TOLERANCE if reference.is_quantized else tolerance_for(reference.dtypes)
        )
        # What rounding the weights costs is for the user to judge.
        self.only_reports = bool(options.roundings)
        self.tolerance = INT8_WEIGHTS_TOLERANCE if self.only_reports else self.tolerance
        self.worst, self.calls = 0.0, 0
        self.remedy = _F16_REMEDY if options.precision == "f16" else ""

    def eager(
        self, inputs: Sequence[np.ndarray], calls: int, *, f64: bool = False
    ) -> list[list[np.ndarray]]:
        """The results of up to `calls` calls in a row. A later one may find a cache full."""
        results: list[list[np.ndarray]] = []
        with self.reference.restoring_state():
            for _ in range(calls):
                try:
                    results.append(self.reference.run(inputs, f64=f64))
                except Exception:
                    if not results:
                        raise
                    break
        return results

    def compare(self, inputs: Sequence[np.ndarray], expected: list[list[np.ndarray]]) -> None:
        self.module.reset()
        names = samples.result_names(self.signature)
        for call, wanted in enumerate(expected):
            for position, (ours, theirs) in enumerate(
                zip(self.entry.run(inputs)[0], wanted, strict=True)
            ):
                error = error_of(ours, theirs, self.reference.is_quantized)
                if self.only_reports and not dtype_of(theirs).is_float:
                    continue
                limit = sys.float_info.max if self.only_reports else self.tolerance
                if error > limit and not self._is_rounding(inputs, call, position, ours, theirs):
                    message = self._describe(names[position], error, inputs, call)
                    raise Disagreement(message, self.signature.name, inputs, self.tolerance)
                self.worst = max(self.worst, error)
            self.calls += 1

    def _is_rounding(
        self,
        inputs: Sequence[np.ndarray],
        call: int,
        position: int,
        ours: np.ndarray,
        theirs: np.ndarray,
    ) -> bool:
        try:
            exact = self.eager(inputs, call + 1, f64=True)[call][position]
        except Exception:
            return False
        return is_rounding(ours, theirs, exact, self.tolerance)

    def _describe(self, name: str, error: float, inputs: Sequence[np.ndarray], call: int) -> str:
        shapes = ", ".join("x".join(map(str, array.shape)) or "scalar" for array in inputs)
        amount = (
            f"by {error:.2g} (the limit is {self.tolerance:g})"
            if math.isfinite(error)
            else "in exact values"
        )
        turn = f", at call {call + 1}" if call else ""
        return (
            f"'{name}' of {self.signature.name} differs from eager {amount}, for inputs "
            f"{shapes}{turn}.{self.remedy}"
        )


def verify(module: Module, traced: Traced, options: Options) -> bool:
    """Raise if the module disagrees with eager. Records the outcome, and samples, in the module.

    Returns False if this machine cannot run the module.
    """
    archive = engine_of(module).archive
    outcome = archive.metadata.verification = {
        "status": "unverified",
        "reason": "verification was turned off",
    }
    worst, calls, runs_here = 0.0, 0, True
    for name, reference in traced.references.items():
        if (example := reference.example) is None:
            outcome["reason"] = "the exported program holds no example inputs"
            return True
        if not (options.verify or options.samples):
            return True
        comparison = _Comparison(module, name, reference, options)
        signature, repeats = (
            comparison.signature,
            _STATEFUL_CALLS if comparison.signature.changed_state else 1,
        )
        if len(example) != len(signature.inputs):
            raise KilnError(
                f"got {len(example)} example tensors, but the program takes "
                f"{len(signature.inputs)}."
            )
        example = [as_array(array, spec) for array, spec in zip(example, signature.inputs)]
        try:
            expected = comparison.eager(example, repeats)
        except Exception as error:
            if not options.verify:
                continue
            raise KilnError(
                f"the model fails in eager PyTorch on the example inputs: {summarize(error)}"
            ) from error
        if options.samples:
            samples.record(
                archive,
                signature,
                example,
                expected[0],
                comparison.tolerance,
                reference.is_quantized,
            )
        if not options.verify:
            continue
        try:
            comparison.compare(example, expected)
        except UnavailableError as error:
            outcome["reason"], runs_here = str(error), False
            continue
        for inputs in other_sizes(signature, example):
            try:
                expected = comparison.eager(inputs, 1)
            except Exception:
                continue  # Repeated values, or this size, are no valid input for the model.
            comparison.compare(inputs, expected)
        for sample in archive.metadata.samples:  # A replay must allow what was accepted here.
            if sample.entry_point == name and comparison.worst > sample.tolerance:
                sample.tolerance = 2 * comparison.worst
        worst, calls = max(worst, comparison.worst), calls + comparison.calls
    module.reset()
    if calls:
        archive.metadata.verification = {"status": "verified", "error": worst, "calls": calls}
        if device := engine_of(module).device_name():
            archive.metadata.verification["device"] = device
    archive.metadata.verification |= options.roundings
    return runs_here
