"""Deciding which schedule of each op to time next, from the times so far."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torchkiln.common.schedules import Candidate

_LEAST_GAIN = 0.97  # Of a candidate's time over the best one's.
_WINS_NEEDED = 2  # One fast timing may be noise.
_COVERED_SHARE = 0.9  # Of a call's time. The cheaper ops are left alone.


@dataclass
class OpSearch:
    """A coordinate descent over one op's candidates. Times are relative to that of `start`."""

    start: Candidate
    candidates: Sequence[Candidate]
    times: dict[Candidate, list[float]] = field(default_factory=dict)
    _turns: Counter[str] = field(default_factory=Counter)  # By the setting that was varied.

    def __post_init__(self) -> None:
        # A kernel that does less of the work would only seem faster.
        self.candidates = [
            x for x in self.candidates if x.takes_in_producer == self.start.takes_in_producer
        ]
        self.times[self.start] = [1.0] * _WINS_NEEDED

    def _time(self, candidate: Candidate) -> float:
        return max(self.times[candidate])

    @property
    def best(self) -> Candidate:
        proven = (x for x, times in self.times.items() if len(times) >= _WINS_NEEDED)
        best = min(proven, key=self._time)
        return best if self._time(best) < _LEAST_GAIN else self.start

    @property
    def gain(self) -> float:
        return 1 - self._time(self.best)

    def trials(self) -> Iterator[Candidate]:
        """Yields what one round should time: promising candidates again, then new ones."""
        best = self.best
        once = [x for x, times in self.times.items() if len(times) < _WINS_NEEDED]
        yield from sorted(
            (x for x in once if self._time(x) < _LEAST_GAIN * self._time(best)), key=self._time
        )
        changes = {
            x: [name for name, value in x.settings.items() if best.settings.get(name) != value]
            for x in self.candidates
            if x not in self.times
        }
        while changes:
            # Settings take turns, each by the candidate that differs in the fewest others.
            places = {name: place for x in changes for place, name in enumerate(x.settings)}
            chosen = min(
                changes,
                key=lambda x: (self._turns[changes[x][0]], places[changes[x][0]], len(changes[x])),
            )
            self._turns[changes.pop(chosen)[0]] += 1
            yield chosen

    def record(self, candidate: Candidate, time: float) -> None:
        if candidate != self.start:
            self.times.setdefault(candidate, []).append(time)


def costly(seconds: Mapping[str, float]) -> list[str]:
    """Returns the fewest ops that take most of the time."""
    ops, left = [], _COVERED_SHARE * sum(seconds.values())
    for op in sorted(seconds, key=lambda op: -seconds[op]):
        ops += [op] if left > 0 else []
        left -= seconds[op]
    return ops
