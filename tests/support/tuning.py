"""Tuning with real timings, for a fixed number of rounds."""

from support.helpers import check
from torchkiln.tuning import tuner
from torchkiln.tuning.search import OpSearch


def tune_briefly(monkeypatch, model, x, **options):
    """Returns the time of each trial, relative to the default's."""
    times, run_round, record = [], tuner._Tuner.run_round, OpSearch.record
    monkeypatch.setattr(tuner._Tuner, "run_round", lambda self: run_round(self) and self.rounds < 2)
    monkeypatch.setattr(OpSearch, "record", lambda *x: (times.append(x[-1]), record(*x)))
    check(model, x, tune=1000, **options)
    assert len(times) == 2
    return times
