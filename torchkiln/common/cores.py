"""How many cores this process can keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores() -> int:
    """Counts the physical cores that the process may use, within any cgroup quota.

    Two threads of one core share its vector units, so they count once.
    """
    return max(1, min([_physical_cores(), *_quotas()]))


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed, cpus = os.sched_getaffinity(0), _ROOT / "sys/devices/system/cpu"
    return len({_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})


def _quotas() -> Iterator[int]:
    """Yields the CPU quota of the process's control group and of each above it, in cgroups v1
    or v2.
    """
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        # A container may see its own group at the top, whatever the name.
        for group in (own, *own.parents):
            folder = _ROOT / "sys/fs/cgroup" / controllers / group
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / file) for file in files).split()
            if len(numbers) == 2 and all(map(str.isdecimal, numbers)):  # Not "max" or -1.
                yield -(-int(numbers[0]) // int(numbers[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
