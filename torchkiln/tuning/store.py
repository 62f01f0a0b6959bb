"""The `--schedules` file: for each CPU or GPU, the schedule that tuning chose for each op.

An entry is only ever looked up among an op's legal candidates, so a stale one cannot be emitted.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from torchkiln.common.cpus import MOST_SCRATCH, find_level
from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.files import check_writable, has_content, replacing
from torchkiln.common.options import Options
from torchkiln.common.schedules import Candidate
from torchkiln.targets import find_target
from torchkiln.tuning.hardware import for_local_card, local_card, with_multiprocessors

_log = logging.getLogger("torchkiln")


class _Section(msgspec.Struct, omit_defaults=True, kw_only=True):
    device: str  # A CPU level, or a GPU's target and architecture.
    card: str | None = None  # As its driver names it.
    l2_bytes: Annotated[int, msgspec.Meta(ge=64 << 10, le=MOST_SCRATCH)] | None = None
    multiprocessors: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    schedules: dict[str, str]

    @property
    def hardware(self) -> tuple[object, ...]:
        return self.device.lower(), self.card, self.l2_bytes, self.multiprocessors


def _section_for(options: Options) -> _Section:
    """Returns an empty section for the hardware that the options describe."""
    target = find_target(options.target, options.cpu, options.arch)
    if target.level:
        l2_bytes = (options.machine or target.level.machine).l2_bytes
        return _Section(device=target.level.name, l2_bytes=l2_bytes, schedules={})
    card = local_card() if target.name == "cuda" else None
    return _Section(
        device=f"{target.name} {target.hardware['arch']}",
        card=card.name if card else None,
        multiprocessors=(options.gpu or target.gpu).multiprocessors,
        schedules={},
    )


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
    """Returns options for this machine's card, which pick the schedules of their file."""
    is_local = options.cpu == "host" and options.arch is None
    options = for_local_card(options)
    if options.portable and (options.tune or options.schedules):
        raise KilnError("--tune and --schedules apply to our own kernels. Leave --portable out.")
    if options.schedules is None:
        return options
    if options.tune:
        check_writable(options.schedules)
    stored, own = _read(options.schedules, may_be_new=bool(options.tune)), _section_for(options)
    alike = [x for x in stored.hardware if x.device.lower() == own.device]
    # A level or an architecture that is named stands for whichever machine was last tuned as it.
    is_measured = is_local and (own.l2_bytes or own.card)
    sections = [x for x in alike if x.hardware == own.hardware] or ([] if is_measured else alike)
    if not sections:
        if not options.tune:
            _log.warning(
                "torchkiln: %s has no schedules for this %s, a %s, so the defaults apply.",
                options.schedules,
                "CPU" if own.l2_bytes else "GPU",
                own.card or own.device,
            )
        return options
    found = sections[-1]
    if own.l2_bytes and found.l2_bytes:
        machine = replace(find_level(options.cpu).machine, l2_bytes=found.l2_bytes)
        options = replace(options, machine=machine)
    elif own.multiprocessors and found.multiprocessors:
        options = with_multiprocessors(options, found.multiprocessors)
    return replace(options, picker=StoredPicker(found.schedules))


def add_schedules(options: Options, entries: Mapping[str, str]) -> None:
    """Adds to the options' file. It is read again, since another compile may have added too."""
    assert options.schedules
    stored, own = _read(options.schedules, may_be_new=True), _section_for(options)
    for old in [x for x in stored.hardware if x.hardware == own.hardware]:
        stored.hardware.remove(old)
        own.schedules |= old.schedules
    own.schedules = dict(sorted((own.schedules | dict(entries)).items()))
    stored.hardware.append(own)
    with replacing(options.schedules) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(stored)) + b"\n")
