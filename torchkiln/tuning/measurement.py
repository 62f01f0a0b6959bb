"""Timing a build on the example inputs: each of its kernels, and whole calls."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from torchkiln.common.schedules import Choice
from torchkiln.runtime import benchmark
from torchkiln.runtime.module import Module

_PROFILE_SECONDS, _TURN_SECONDS, _TURNS = 0.4, 0.15, 7


@dataclass
class Build:
    module: Module
    choices: list[Choice]
    inputs: Mapping[str, list[np.ndarray]]  # By entry point.

    def call_seconds(self, seconds: float = _TURN_SECONDS) -> float:
        """Returns the time of one call of each entry point."""
        self.module.reset()
        timed = (
            benchmark.latencies(self.module, *entry, seconds, least_calls=2)
            for entry in self.inputs.items()
        )
        return sum(map(statistics.median, timed))

    def choice_seconds(self, latency: float) -> list[tuple[Choice, float]]:
        """Times each op within whole calls, so that the caches hold what they would in use.

        An op is left out if it never ran, or if IREE merged its kernel with another's.
        """
        rows = [
            x
            for entry in self.inputs.items()
            for x in benchmark.profile(self.module, *entry, latency / _PROFILE_SECONDS)
        ]
        each = {row.kernel: row.seconds / row.dispatches for row in rows}
        timed = (x for x in self.choices if x.kernels and each.keys() >= set(x.kernels))
        return [(x, sum(each[name] for name in x.kernels)) for x in timed]


def speedup(old: Build, new: Build) -> float:
    """Compares whole calls. The two take turns, since a machine's speed drifts."""
    return statistics.median(old.call_seconds() / new.call_seconds() for _ in range(_TURNS))
