"""Measuring what `quantize` and `precision` cost, and failing a build that they made useless."""

import contextlib
from collections.abc import Sequence

import numpy as np

from torchkiln.common.errors import KilnError, MismatchError
from torchkiln.common.options import Options
from torchkiln.runtime.module import Module, entry_of
from torchkiln.verify.comparison import Comparison
from torchkiln.verify.quantization.metrics import Pair, Report, changed_shares, quantization_metrics
from torchkiln.verify.random_inputs import redrawn
from torchkiln.verify.reference import Arrays
from torchkiln.verify.samples import result_names
from torchkiln.verify.tolerance import MOST_CHANGED, MOST_LOSS
from torchkiln.verify.traced import Traced

_FEWEST_NUMBERS = 16  # An output needs so many before its spread says anything.


def _ours(module: Module, name: str, inputs: Arrays) -> Arrays:
    return entry_of(module.new_state(), name).run([x.copy() for x in inputs])[0]


def _around_the_example(comparison: Comparison) -> list[Pair]:
    """Returns the call on the example, and some on drawn inputs if an output is small or
    constant.
    """
    module, name, example = comparison.module, comparison.signature.name, comparison.example
    (usual,) = comparison.eager(example, 1)
    calls: list[Pair] = [(_ours(module, name, example), usual)]
    counts = (x.size if (x != x.flat[0]).any() else 1 for x in usual if x.size)
    for seed in range((_FEWEST_NUMBERS - 1) // min(counts, default=_FEWEST_NUMBERS)):
        drawn = comparison.reference.within_bounds(redrawn(example, seed))
        for expected in comparison.eager_if_valid(drawn, usual):
            with contextlib.suppress(KilnError):
                calls.append((_ours(module, name, drawn), expected))
    return calls


def require_useful(
    names: Sequence[str], calls: Sequence[Pair], data: str, options: Options
) -> Report:
    """Raises if an output is of no use. `data` says what the calls were made on."""
    report, chosen = quantization_metrics(names, calls), " and ".join(options.roundings.values())
    faults = [
        f"the error of '{name}' is {found['loss']:.0%} of its spread (the limit is {MOST_LOSS:.0%})"
        for name, found in report.items()
        if found["loss"] > MOST_LOSS
    ]
    faults += [
        f"{share:.0%} of '{name}' changes"
        for name, share in changed_shares(names, calls).items()
        if share > MOST_CHANGED
    ]
    if faults:
        remedy = (
            "Calibrate on inputs like the example, or choose"
            if options.quantize == "int8"
            else "Choose"
        )
        raise MismatchError(
            f"{chosen} makes this model useless: on {data}, {faults[0]}. {remedy} more bits."
        )
    return report


def on_examples(module: Module, traced: Traced, options: Options) -> Report:
    """Judges every entry point, and returns the report on `main`."""
    reports = {}
    for name, reference in traced.references.items():
        comparison = Comparison(module, name, reference, options)
        calls = _around_the_example(comparison)
        reports[name] = require_useful(
            result_names(comparison.signature), calls, "the example", options
        )
    return reports["main"]


def on_batches(
    module: Module, batches: Sequence[tuple[Arrays, Sequence[np.ndarray]]], options: Options
) -> Report:
    """Judges the module on calibration batches.

    Each has its inputs, and the float model's outputs.
    """
    names = [spec.name for spec in entry_of(module, "main").signature.outputs]
    calls = [(_ours(module, "main", inputs), floats) for inputs, floats in batches]
    if len(calls) * min((x.size for x in calls[0][1]), default=0) < _FEWEST_NUMBERS:
        return quantization_metrics(names, calls)
    return require_useful(names, calls, "the calibration data", options)
