"""Choosing the calls that a file keeps for `kiln check`. None holds a value of the user's."""

import contextlib
from collections.abc import Sequence

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.verify import samples
from torchkiln.verify.comparison import Comparison
from torchkiln.verify.random_inputs import unrelated
from torchkiln.verify.reference import Arrays, Reference
from torchkiln.verify.tolerance import (
    ROUNDED_INPUTS_TOLERANCE,
    tolerance_for,
    tolerance_of_precision,
)
from torchkiln.verify.traced import Traced

_Call = tuple[Arrays, Arrays, list[float]]  # Inputs, results and their limits.


def store_samples(module: Module, runner: Module | None, traced: Traced, options: Options) -> None:
    """Stores a sample for each entry point.

    `runner` is the module or its stand-in. A lossy build must give its results, not eager's.
    """
    chain: list[tuple[str, Reference, Arrays]] = []
    for name, reference in traced.references.items():
        if reference.example is None or not samples.can_hold(reference.example):
            continue
        comparison = Comparison(runner or module, name, reference, options)
        call = _valid_call(comparison, runs=runner is not None)
        if call is None:
            continue
        inputs, results, limits = call
        chain = [*(chain if reference.source.follows else ()), (name, reference, inputs)]
        if runner and options.roundings:
            own = runner.new_state()
            results = [entry_of(own, x).run([y.copy() for y in given])[0] for x, _, given in chain][
                -1
            ]
            slack = 0 if runner is module else _slack_of_a_stand_in(module, options)
            limits = [max(limit, slack) for limit in reference.tolerances]
        elif chain[1:]:
            results = _after(chain)
        signature, archive = comparison.signature, engine_of(module).archive
        follows = bool(chain[1:])
        samples.record(archive, signature, inputs, results, limits, reference.is_quantized, follows)
    (runner or module).reset()


def _valid_call(comparison: Comparison, *, runs: bool) -> _Call | None:
    reference, example = comparison.reference, comparison.example
    if reference.trusts_its_inputs and not runs:
        return None  # Only the module would notice that eager gave us this process's memory.
    fallback = None
    for drawn in [example] if reference.source.is_made_up else unrelated(example):
        inputs = reference.within_bounds(drawn)
        if not (expected := comparison.eager_if_valid(inputs)):
            continue
        with contextlib.suppress(KilnError):  # Rounding decides a tie, or the module checks more.
            call = (
                (inputs, *comparison.compare(inputs, expected))
                if runs
                else (inputs, expected[0], comparison.tolerances)
            )
            if samples.are_telling(expected[0]):
                return call
            fallback = fallback or call
    return fallback


def _slack_of_a_stand_in(module: Module, options: Options) -> float:
    """Returns the tolerance between a module and its stand-in.

    Their sums differ in the last bits, which moves some rounded inputs of layers by a step.
    """
    report = engine_of(module).archive.metadata.quantization or {}
    if report.get("layers", {}).keys() & {"int8", "int4-weights"}:
        return ROUNDED_INPUTS_TOLERANCE
    rounded = ["bf16"] if report and engine_of(module).archive.metadata.generation else []
    return max(tolerance_for(rounded), tolerance_of_precision(options.precision))


def _after(chain: Sequence[tuple[str, Reference, Arrays]]) -> Arrays:
    """Returns eager's results for the last of these calls."""
    with contextlib.ExitStack() as stack:
        for _, reference, inputs in chain:
            stack.enter_context(reference.restoring_state())
            results = reference.run(inputs)
    return results
