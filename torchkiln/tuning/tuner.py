"""`--tune`: rounds of building the whole module with other schedules, and profiling it.

Every costly op tries a candidate in each round, and an op that a model repeats tries several.
Where single kernels cannot be timed, one op has each round to itself, and whole calls are timed.
"""

import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.common.schedules import Candidate, Picker
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.progress import Progress
from torchkiln.runtime import benchmark
from torchkiln.tuning.measurement import Build, speedup
from torchkiln.tuning.search import OpSearch, costly
from torchkiln.tuning.store import StoredPicker, add_schedules
from torchkiln.verify.tolerance import ROUNDED_INPUTS_TOLERANCE, compare, tolerance_of_precision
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
        self._expected, self._profiles = (
            self._base.results(),
            benchmark.can_profile(self._base.module),
        )
        shares = self._base.choice_seconds if self._profiles else self._base.estimated_seconds
        for choice, seconds in shares(self._latency):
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

    def _agrees(self, build: Build) -> bool:
        """Returns whether a build gives the results of the first, as nearly as sums can."""
        options, found = self._backend.options, build.results()
        slack = (
            ROUNDED_INPUTS_TOLERANCE
            if options.quantize
            else tolerance_of_precision(options.precision)
        )
        references = self._traced.references.values()
        limits = [(max(limit, slack), x.is_quantized) for x in references for limit in x.tolerances]
        return all(
            compare(ours, theirs, limit, quantized=quantized).passed
            for ours, theirs, (limit, quantized) in zip(found, self._expected, limits)
        )

    def run_round(self) -> bool:
        """Returns whether there was anything left to time."""
        started, ops = time.monotonic(), costly(self._seconds)
        if self._profiles:
            tried = self._try({op: self._searches[op].trials() for op in ops})
        else:
            # The op whose time is the largest for the number of its trials.
            ops.sort(key=lambda op: len(self._searches[op].times) / self._seconds[op])
            firsts = ((op, x) for op in ops for x in self._searches[op].trials())
            tried = self._try({op: itertools.repeat(x) for op, x in itertools.islice(firsts, 1)})
        self.rounds, self.round_seconds = self.rounds + 1, time.monotonic() - started
        return tried

    def _try(self, trials: Mapping[str, Iterator[Candidate]]) -> bool:
        """Builds with a trial for each use of each op, and records their times."""
        tried: dict[tuple[str, Candidate], None] = {}

        def pick(op: str, candidates: Sequence[Candidate]) -> Candidate:
            if (trial := next(trials[op], None) if op in trials else None) is None:
                return self._first_pick(op, candidates)
            tried[op, trial] = None
            return trial if trial in candidates else self._first_pick(op, candidates)

        try:
            build = self._build(pick)
            agrees = self._agrees(build)
        except KilnError:
            agrees = False
        if agrees:
            self._record(build, list(tried))
        else:
            self._isolate(list(tried))
        return bool(tried)

    def _record(self, build: Build, tried: Sequence[tuple[str, Candidate]]) -> None:
        if not self._profiles:
            for op, trial in tried:
                change = self._latency * (1 / speedup(self._base, build) - 1)
                self._searches[op].record(trial, max(1 + change / self._seconds[op], 0))
            return
        new = {(x.op, x.candidate): y for x, y in build.choice_seconds(self._latency)}
        old = {x.op: seconds for x, seconds in self._base.choice_seconds(self._latency)}
        for op, trial in tried:
            self._searches[op].record(trial, new.get((op, trial), math.inf) / old[op])

    def _isolate(self, tried: Sequence[tuple[str, Candidate]]) -> None:
        """Finds by halves the trials that gave other results, and rules them out."""
        if len(tried) == 1:
            ((op, trial),) = tried
            _log.warning(
                "torchkiln: %s fails or changes the results of %s, so it is not used.", trial, op
            )
            self._searches[op].record(trial, math.inf)
            return
        for half in filter(None, (tried[::2], tried[1::2])):
            self._try({op: iter([x for own, x in half if own == op]) for op, _ in half})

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
            if self._agrees(tuned) and (gain := speedup(self._base, tuned)) >= _LEAST_SPEEDUP:
                return entries, gain
        return {}, 1
