"""The `--schedules` file: for each CPU, the schedule that tuning chose for each op.

An entry is only ever looked up among an op's legal candidates, so a stale one cannot be emitted.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from torchkiln.common.cpus import MOST_SCRATCH, find_level, runs_here
from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.files import check_writable, has_content, replacing
from torchkiln.common.options import Options
from torchkiln.common.schedules import Candidate

_log = logging.getLogger("torchkiln")


class _Section(msgspec.Struct):
    cpu: str
    l2_bytes: Annotated[int, msgspec.Meta(ge=64 << 10, le=MOST_SCRATCH)]
    schedules: dict[str, str]


class _File(msgspec.Struct):
    torchkiln_schedules: Literal[1]
    hardware: list[_Section]


@dataclass
class StoredPicker:
    """Picks each op's stored schedule, or else its default."""

    entries: Mapping[str, str]
    stale: set[str] = field(default_factory=set)

    def __call__(self, op: str, candidates: Sequence[Candidate]) -> Candidate:
        if op not in self.entries:
            return candidates[0]
        found = next((x for x in candidates if str(x) == self.entries[op]), None)
        if found is None and op not in self.stale:
            self.stale.add(op)
            _log.warning(
                "torchkiln: the stored schedule of %s no longer applies. Tune it again.", op
            )
        return found or candidates[0]


def _read(path: Path, *, may_be_new: bool) -> _File:
    if may_be_new and not has_content(path):
        return _File(1, [])
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _File)
    except OSError as error:
        raise KilnError(
            f"cannot read the schedules in {path}: {error.strerror}. --tune SECONDS writes them."
        ) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise KilnError(
            f"{path} is not a file of schedules that --tune wrote: {summarize(error)}"
        ) from None


def with_stored_schedules(options: Options) -> Options:
    """Returns options that pick the schedules of their file. It refuses what cannot be tuned."""
    if options.tune is None and options.schedules is None:
        return options
    if options.target != "cpu" or options.portable:
        raise KilnError("--tune and --schedules apply to our CPU kernels alone. Leave them out.")
    level = find_level(options.cpu)
    if options.tune and not runs_here(level):
        raise KilnError(
            f"this machine cannot run {level.name}, so it cannot time it. "
            "Tune on one that can, and bring its --schedules file here."
        )
    if options.schedules is None:
        return options
    if options.tune:
        check_writable(options.schedules)
    stored = _read(options.schedules, may_be_new=bool(options.tune))
    sections = [x for x in stored.hardware if x.cpu.lower() == level.name]
    if options.cpu == "host":  # A named level stands for whichever machine was last tuned as it.
        sections = [x for x in sections if x.l2_bytes == level.machine.l2_bytes]
    if not sections:
        if not options.tune:
            _log.warning(
                "torchkiln: %s has no schedules for this CPU, a %s, so the defaults apply.",
                options.schedules,
                level.name,
            )
        return options
    machine = replace(level.machine, l2_bytes=sections[-1].l2_bytes)
    return replace(options, machine=machine, picker=StoredPicker(sections[-1].schedules))


def add_schedules(options: Options, entries: Mapping[str, str]) -> None:
    """Adds to the options' file. It is read again, since another compile may have added too."""
    assert options.schedules
    level, stored = find_level(options.cpu), _read(options.schedules, may_be_new=True)
    own = _Section(level.name, (options.machine or level.machine).l2_bytes, {})
    for old in [
        x for x in stored.hardware if (x.cpu.lower(), x.l2_bytes) == (own.cpu, own.l2_bytes)
    ]:
        stored.hardware.remove(old)
        own.schedules |= old.schedules
    own.schedules = dict(sorted((own.schedules | dict(entries)).items()))
    stored.hardware.append(own)
    with replacing(options.schedules) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(stored)) + b"\n")
