"""What this machine has: its instructions, its cores and its floating-point mode."""

from torchkiln.native.host_runtime import x86_64 as machine
from torchkiln.native.host_runtime.language import address_of, assembly, stack_bytes
from torchkiln.native.host_runtime.libc import (
    PATH_MAX,
    SET_BYTES,
    fclose,
    fopen,
    fscanf,
    memset,
    snprintf,
    syscall,
)
from torchkiln.native.host_runtime.tables import NOWHERE, Level, program

_SIBLINGS = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"


def _has(level: Level) -> bool:
    for i in range(level.feature_count):
        feature = level.features[i]
        if machine.feature_bits(feature) & feature.mask != feature.mask:
            return False
    return True


def best_level() -> int:
    best = NOWHERE
    for number in range(program.level_count):
        if _has(program.levels[number]):
            best = number
    return best


def _number_in(path: str, pattern: str) -> int:
    """Returns the number that a file holds, or -1."""
    found: list[int] = stack_bytes(8)
    found[0] = -1
    if file := fopen(path, "re"):
        fscanf(file, pattern, found)
        fclose(file)
    return found[0]


def _is_in(cpus: list[int], cpu: int) -> int:
    return cpus[cpu // 64] >> cpu % 64 & 1


def allowed_cpus(counts_siblings: bool) -> int:
    """Counts the CPUs that this thread may run on, or only one of each physical core."""
    allowed: list[int] = stack_bytes(SET_BYTES)
    seen: list[int] = stack_bytes(SET_BYTES)
    path = stack_bytes(PATH_MAX)
    memset(allowed, 0, SET_BYTES)
    memset(seen, 0, SET_BYTES)
    if syscall(machine.SYS_SCHED_GETAFFINITY, 0, SET_BYTES, address_of(allowed[0])) < 0:
        return 8 * SET_BYTES  # There are more than a set holds.
    count = 0
    for cpu in range(8 * SET_BYTES):
        if _is_in(allowed, cpu):
            snprintf(path, PATH_MAX, _SIBLINGS, cpu)
            first = -1 if counts_siblings else _number_in(path, "%ld")
            core = first if first >= 0 and first < cpu else cpu
            count += 1 - _is_in(seen, core)
            seen[core // 64] |= 1 << core % 64
    return count


def usable_cores() -> int:
    """Counts the physical cores, within the quota of a container in cgroups v2 or v1."""
    quota = _number_in("/sys/fs/cgroup/cpu.max", "%ld")
    period = _number_in("/sys/fs/cgroup/cpu.max", "%*s %ld")
    if period < 0:
        quota = _number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "%ld")
        period = _number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "%ld")
    cores = allowed_cpus(False)
    return min(cores, (quota + period - 1) // period) if quota > 0 and period > 0 else cores


def flush_subnormals() -> int:
    """Sets the mode that IREE runs kernels in, and returns the mode before."""
    mode = assembly(machine.FLOAT_MODE.read, "=r")
    set_float_mode(mode | machine.FLOAT_MODE.flushing_bits)
    return mode


def set_float_mode(mode: int) -> None:
    assembly(machine.FLOAT_MODE.write, "r,~{memory}", mode)
