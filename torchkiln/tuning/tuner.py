"""`--tune`: rounds of building the whole module with other schedules, and profiling it.

Every costly op tries a candidate in each round, and an op that a model repeats tries several.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torchkiln.common.options import Options
from torchkiln.common.schedules import Candidate, Picker
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.progress import Progress
from torchkiln.runtime import benchmark
from torchkiln.tuning.measurement import Build, speedup
from torchkiln.tuning.search import OpSearch, costly
from torchkiln.tuning.store import StoredPicker, add_schedules
from torchkiln.verify.traced import Traced

_LEAST_SPEEDUP = 1.01
_log = logging.getLogger("torchkiln")


def tune(traced: Traced, backend: IreeBackend, progress: Progress) -> Options:
    """Returns the backend's options, with a picker for the fastest schedules that were found."""
    options = backend.options
    assert options.tune
    deadline, tuner = time.monotonic() + options.tune, _Tuner(traced, backend)
    try:
        # The last build and its comparison take about as long as a round.
        while time.monotonic() + 2 * tuner.round_seconds < deadline and tuner.run_round():
            progress.detail(
                f"round {tuner.rounds}, about {tuner.expected_gain:.0%} saved. Ctrl-C keeps that."
            )
    except KeyboardInterrupt as interrupt:
        if type(interrupt) is not KeyboardInterrupt:  # A request to terminate.
            raise
    entries, gain = tuner.winners()
    if tuner.rounds < 2:
        _log.warning(
            "torchkiln: tuning needs several rounds, of about %.0f s each, and had %d.",
            math.ceil(tuner.round_seconds),
            tuner.rounds,
        )
    _log.warning(
        "torchkiln: tuning changed %d schedules, and made a call %.2f times as fast.",
        len(entries),
        gain,
    )
    if options.schedules:
        add_schedules(options, entries)
    return replace(options, picker=tuner.picker_for(entries))


class _Tuner:
    def __init__(self, traced: Traced, backend: IreeBackend) -> None:
        self._traced, self._backend, self._searches = traced, backend, dict[str, OpSearch]()
        self._first_pick = backend.options.picker or StoredPicker({})
        self._base = self._build(self._listing, cache=backend.options.cache)
        self._latency, self._seconds = self._base.call_seconds(), defaultdict[str, float](float)
        for choice, seconds in self._base.choice_seconds(self._latency):
            self._seconds[choice.op] += seconds
        self.rounds, self.round_seconds = 0, 0.0

    def _listing(self, op: str, candidates: Sequence[Candidate]) -> Candidate:
        chosen = self._first_pick(op, candidates)
        self._searches.setdefault(op, OpSearch(chosen, candidates))
        return chosen

    def _build(self, picker: Picker, *, cache: bool = False) -> Build:
        options = replace(self._backend.options, picker=picker, cache=cache, dump_ir=None)
        backend = IreeBackend(options, self._backend.calibration)
        module, references = backend.build(self._traced), self._traced.references.items()
        inputs = {
            name: x.example or benchmark.example_inputs(module, name) for name, x in references
        }
        return Build(module, backend.choices, inputs)

    def picker_for(self, entries: dict[str, str]) -> Picker:
        tuned = StoredPicker(entries)
        return lambda op, candidates: (tuned if op in entries else self._first_pick)(op, candidates)

    def run_round(self) -> bool:
        """Returns whether there was anything left to time."""
        started, trials = (
            time.monotonic(),
            {op: self._searches[op].trials() for op in costly(self._seconds)},
        )
        tried: list[tuple[str, Candidate]] = []

        def pick(op: str, candidates: Sequence[Candidate]) -> Candidate:
            if (trial := next(trials[op], None) if op in trials else None) is None:
                return self._first_pick(op, candidates)
            tried.append((op, trial))
            return trial if trial in candidates else self._first_pick(op, candidates)

        new = {(x.op, x.candidate): y for x, y in self._build(pick).choice_seconds(self._latency)}
        old = {x.op: seconds for x, seconds in self._base.choice_seconds(self._latency)}
        for op, trial in tried:
            self._searches[op].record(trial, new.get((op, trial), math.inf) / old[op])
        self.rounds, self.round_seconds = self.rounds + 1, time.monotonic() - started
        return bool(tried)

    def _savings(self) -> dict[str, float]:
        """Returns the seconds that each op's best candidate should save, the most first."""
        saved = ((op, seconds * self._searches[op].gain) for op, seconds in self._seconds.items())
        return dict(sorted((x for x in saved if x[1] > 0), key=lambda x: -x[1]))

    @property
    def expected_gain(self) -> float:
        return sum(self._savings().values()) / self._latency

    def winners(self) -> tuple[dict[str, str], float]:
        """Returns the best schedules and their speedup, or none if whole calls do not gain."""
        entries = {op: str(self._searches[op].best) for op in self._savings()}
        if entries:
            tuned = self._build(self.picker_for(entries), cache=self._backend.options.cache)
            if (gain := speedup(self._base, tuned)) >= _LEAST_SPEEDUP:
                return entries, gain
        return {}, 1
