"""Choosing a kernel family and a schedule for an op."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_mlir import ir

from torchkiln.common.schedules import Candidate, Choice, Picker
from torchkiln.dialect import Op
from torchkiln.ir.locations import source_line
from torchkiln.ir.rewrite import NoMatch, Replacement
from torchkiln.lowering.kernels.deduplication import describe
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.launch import Launch, Plan

# Takes an op and a new launch. It returns None if the op is not its concern, raises NoMatch for a
# near miss, and returns a plan straight away if its kernel has no schedule to choose.
Matcher = Callable[[Any, Any], Family[Any] | Plan | None]


class _Match(NamedTuple):
    family: Family[Any]
    launch: Launch[Any]
    best: Hashable  # The family's first schedule.


@dataclass(frozen=True)
class Selector:
    """Makes the rewrites that replace ops by kernels, for one machine."""

    new_launch: Callable[[Op], Launch[Any]]
    table: KernelTable
    picker: Picker | None = None

    def __call__(self, *matchers: Matcher) -> Callable[[Op], Replacement]:
        def rewrite(op: Op) -> Replacement:
            found = self._match(op, matchers)
            if isinstance(found, Plan):
                return found.finish(self.table.dispatch(found))
            return self._emit(op, found) if found else None

        return rewrite

    def _match(self, op: Op, matchers: Sequence[Matcher]) -> Plan | list[_Match]:
        matches, misses = list[_Match](), list[NoMatch]()
        for matcher in matchers:
            try:
                found = matcher(op, launch := self.new_launch(op))
                if isinstance(found, Plan):
                    return found
                if found is not None:
                    firsts = itertools.islice(found.schedules(), 1)
                    matches += [_Match(found, launch, best) for best in firsts]
            except NoMatch as miss:
                misses.append(miss)
        if misses and not matches:
            raise misses[0]
        return matches

    def _emit(self, op: Op, matches: list[_Match]) -> Replacement:
        matches.sort(key=lambda match: match.family.cycles(match.best))
        match, chosen = matches[0], Candidate(matches[0].family.NAME, matches[0].best)
        description = describe(op) if self.picker else op.NAME
        if self.picker:
            every = {Candidate(x.family.NAME, y): x for x in matches for y in x.family.schedules()}
            match = every[chosen := self.picker(description, list(every))]
        match.launch.schedule = chosen.schedule
        plan, earlier = match.family.emit(chosen.schedule), len(self.table.called)
        results, line = self.table.dispatch(plan), source_line(ir.Location.current)
        self.table.choices.append(
            Choice(description, chosen, line, tuple(self.table.called[earlier:]))
        )
        return plan.finish(results)
