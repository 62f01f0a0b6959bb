"""Calls on drawn inputs, stored with their results so that any machine can replay them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln.common.signature import Signature, distinct_names
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.metadata import Sample
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.verify.tolerance import compare

MOST_INPUT_BYTES = 4 << 20
MOST_RESULT_BYTES = 256 << 10  # Of all results together. Larger ones are thinned.


def result_names(signature: Signature) -> list[str]:
    changed = (signature.inputs[position] for position in signature.changed_inputs)
    return distinct_names([spec.name for spec in (*signature.outputs, *changed)])


def can_hold(inputs: Sequence[np.ndarray]) -> bool:
    return sum(array.nbytes for array in inputs) <= MOST_INPUT_BYTES


def are_telling(results: Sequence[np.ndarray]) -> bool:
    """Returns whether results can show a fault.

    NaN, infinity and empty ones agree with almost any code.
    """
    return all(x.size and np.isfinite(x.astype(np.float64)).all() for x in results)


def record(
    archive: Archive,
    signature: Signature,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    tolerances: list[float],
    quantized: bool,
    follows: bool,
) -> None:
    # An odd step reaches every column of a tensor whose sizes are powers of two.
    steps = [math.ceil(array.nbytes * len(results) / MOST_RESULT_BYTES) | 1 for array in results]
    thinned = (array.reshape(-1)[::step] for array, step in zip(results, steps))
    stored_inputs = [
        archive.store(spec.name, array) for spec, array in zip(signature.inputs, inputs)
    ]
    expected = [archive.store(name, array) for name, array in zip(result_names(signature), thinned)]
    archive.metadata.samples.append(
        Sample(signature.name, stored_inputs, expected, steps, tolerances, quantized, follows)
    )


@dataclass(frozen=True)
class Outcome:
    entry_point: str
    output: str
    error: float
    tolerance: float
    passed: bool


def replay(module: Module) -> Iterator[Outcome]:
    archive, own = engine_of(module).archive, module.new_state()
    for sample in archive.metadata.samples:
        own = own if sample.follows else module.new_state()
        entry = entry_of(own, sample.entry_point)
        results, _ = entry.run([archive.fetch(stored) for stored in sample.inputs])
        for result, stored, step, limit in zip(
            results, sample.expected, sample.steps, sample.tolerances
        ):
            thinned, expected = result.reshape(-1)[::step], archive.fetch(stored)
            error, passed = compare(thinned, expected, limit, quantized=sample.quantized)
            yield Outcome(sample.entry_point, stored.name, error, limit, passed)
