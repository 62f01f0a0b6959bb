"""Timing a build on the example inputs: each of its kernels, and whole calls."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from torchkiln.common.expressions import evaluate
from torchkiln.common.schedules import Choice
from torchkiln.runtime import benchmark
from torchkiln.runtime.module import Module, engine_of, entry_of

_PROFILE_SECONDS, _TURN_SECONDS, _TURNS = 0.4, 0.15, 7
_FLOPS_PER_BYTE = 16  # At which a typical GPU is bound by neither arithmetic nor memory.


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

    def results(self) -> list[np.ndarray]:
        own = self.module.new_state()
        calls = (
            entry_of(own, name).run([x.copy() for x in given])
            for name, given in self.inputs.items()
        )
        return [result for results, _ in calls for result in results]

    def estimated_seconds(self, latency: float) -> list[tuple[Choice, float]]:
        """Shares out a call's time by each op's work, for a device that has no profiler."""
        archive = engine_of(self.module).archive.metadata
        sizes = {x.name: x.example for entry in archive.entry_points for x in entry.symbols}

        def work(name: str) -> float:
            flops, bytes = (
                evaluate(archive.kernels[name][x], sizes.__getitem__) for x in ("flops", "bytes")
            )
            return 1 + max(flops / _FLOPS_PER_BYTE, bytes)

        works = [(x, sum(map(work, archive.kernels.keys() & x.kernels))) for x in self.choices]
        return [(x, latency * own / sum(y for _, y in works)) for x, own in works if own]

    def choice_seconds(self, latency: float) -> list[tuple[Choice, float]]:
        """Times each op within whole calls, so that the caches hold what they would in use.

        An op is left out if none of its kernels ran, or if IREE merged them with another's.
        """
        rows = [
            x
            for entry in self.inputs.items()
            for x in benchmark.profile(self.module, *entry, latency / _PROFILE_SECONDS)
        ]
        each = {row.kernel: row.seconds / row.dispatches for row in rows}
        # A GPU skips an op's kernels for other sizes. IREE merges only those of the same code.
        known = engine_of(self.module).archive.metadata.kernels.keys()
        timed = (x for x in self.choices if each.keys() & x.kernels and known >= set(x.kernels))
        return [(x, sum(each.get(name, 0) for name in x.kernels)) for x in timed]


def speedup(old: Build, new: Build) -> float:
    """Compares whole calls. The two take turns, since a machine's speed drifts."""
    return statistics.median(old.call_seconds() / new.call_seconds() for _ in range(_TURNS))
