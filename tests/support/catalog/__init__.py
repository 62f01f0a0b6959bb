"""Small models of each family, that every target's tests run at several sizes."""

from importlib import import_module

import torch

from support.drawn_cases import Case, check_together

FAMILIES = ("sizes", "control", "recurrent", "signals", "detection", "others")


def at_sizes(model, make, *sizes):
    """`make(size)` gives inputs. The first size is the example's. Axes that vary are dynamic."""
    calls = [(x,) if isinstance(x, torch.Tensor) else tuple(x) for x in map(make, sizes)]
    dynamic = [
        [axis for axis in range(given[0].dim()) if len({x.size(axis) for x in given}) > 1]
        for given in zip(*calls)
    ]
    return Case(model, calls[0], dynamic, (calls[1:] or [None])[0], further=tuple(calls[2:]))


def cases_of(family):
    cases = import_module(f"support.catalog.{family}").cases()
    for name, case in cases.items():
        case.drawn = name
    return cases


def check_family(family, *machines, without=()):
    """`without` are words in the names of the cases to leave out."""
    cases = cases_of(family)
    check_together([cases[x] for x in cases if not any(map(x.count, without))], machines)
