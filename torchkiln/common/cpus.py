"""CPU levels: what a module may assume of its machine, and what this machine has."""

import ctypes
import functools
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torchkiln.common.errors import KilnError, did_you_mean

CACHE_LINE = 64
Masks = Literal["none", "word loads", "all"]


@dataclass(frozen=True)
class Machine:
    """The description of a CPU that kernels are scheduled for."""

    lanes: int  # f32 elements in a vector register.
    registers: int
    l2_bytes: int  # A workgroup's scratch memory is sized by it.
    masks: Masks = "none"  # Which masked loads and stores cost no more than plain ones.
    dot_product: str | None = None  # The instruction that sums 8-bit products.
    bf16_product: str | None = None  # The instruction that sums bf16 products.
    has_amx: bool = False
    by_lane: bool = False  # Whether a multiply can take any one lane of a vector for free.

    # The figures below guide the choice of schedules. They are typical ones, not this machine's.
    fmas_per_cycle: int = 2  # Vector multiply-adds, on one core.
    memory_bytes_per_cycle: int = 8  # That one core streams from memory.
    memory_streams: int = 8  # Sequential reads that it takes to reach that rate.
    prefetches_streams: bool = True  # Whether prefetching those reads helps.
    prefetch_bytes: int = 4096  # How far ahead of one such read to prefetch.
    weight_block_bytes: int = 64 << 10  # Weights that stay near the L1 cache as rows pass them.
    few_rows: int = 0  # Up to so many, blocks of a quarter of that size do better.
    most_short_k: int = 1 << 31  # Past it, a tall matmul gains nothing from short blocks of rows.
    shared_cache_bytes: int = 6 << 20  # Weights that stay in the last-level cache.
    least_task_flops: int = 1 << 18  # Less work than this is not worth giving to a worker.
    least_task_elements: int = 8192  # The same, for a kernel that is bound by memory.
    most_tasks: int = 256  # Enough to keep the largest machine busy.

    @property
    def sums_four_products(self) -> bool:
        """Whether one instruction sums four 8-bit products into 32 bits."""
        return self.dot_product not in (None, "pmaddubsw")

    def for_64_bits(self) -> "Machine":
        """Returns the machine as a kernel on 8-byte elements sees it: each holds half as many."""
        halved = {x: getattr(self, x) // 2 for x in ("lanes", "l2_bytes", "weight_block_bytes")}
        return replace(self, **halved)

    @property
    def name(self) -> str:
        return f"{32 * self.lanes}-bit vectors, {self.registers} registers"


@dataclass(frozen=True)
class Level:
    name: str
    architecture: str
    llvm_cpu: str
    llvm_features: str
    features: tuple[str, ...]  # As NumPy names them.
    machine: Machine


_V2 = ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT")
_V3 = (*_V2, "AVX", "AVX2", "FMA3", "F16C")
_V4 = (*_V3, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
# With Linux's names.
_UNKNOWN_TO_NUMPY = {"AVXVNNI": "avx_vnni", "I8MM": "i8mm", "BF16": "bf16"}
_UNKNOWN_TO_NUMPY |= {"AVX512BF16": "avx512_bf16", "AMXBF16": "amx_bf16", "AMXINT8": "amx_int8"}
_KIB = 1024
_NEON = Machine(4, 32, 256 * _KIB, by_lane=True)
# As timed on Zen 3, whose own prefetcher follows four streams, and is hindered by ours.
_AVX2 = Machine(
    8, 16, 256 * _KIB, "word loads", "pmaddubsw", memory_streams=4, prefetches_streams=False
)
_AVX512 = Machine(16, 32, 512 * _KIB, "all", "pmaddubsw", few_rows=80, most_short_k=160)
_V4_BF16 = replace(_AVX512, dot_product="vnni", bf16_product="vdpbf16ps")

# From least to most capable, within each architecture.
LEVELS = {
    level.name: level
    for level in (
        Level("x86-64", "x86_64", "x86-64", "", (), Machine(4, 16, 256 * _KIB)),
        Level(
            "x86-64-v2",
            "x86_64",
            "x86-64-v2",
            "",
            _V2,
            Machine(4, 16, 256 * _KIB, "none", "pmaddubsw"),
        ),
        Level(
            "x86-64-v3",
            "x86_64",
            "x86-64-v3",
            "",
            _V3,
            _AVX2,
        ),
        Level(
            "x86-64-v3-vnni",
            "x86_64",
            "x86-64-v3",
            "+avxvnni",
            (*_V3, "AVXVNNI"),
            Machine(8, 16, 256 * _KIB, "word loads", "vnni"),
        ),
        Level(
            "x86-64-v4",
            "x86_64",
            "x86-64-v4",
            "",
            _V4,
            _AVX512,
        ),
        Level(
            "x86-64-v4-vnni",
            "x86_64",
            "x86-64-v4",
            "+avx512vnni",
            (*_V4, "AVX512VNNI"),
            replace(_AVX512, dot_product="vnni"),
        ),
        Level(
            "x86-64-v4-bf16",
            "x86_64",
            "x86-64-v4",
            "+avx512vnni,+avx512bf16",
            (*_V4, "AVX512VNNI", "AVX512BF16"),
            _V4_BF16,
        ),
        Level(
            "x86-64-v4-amx",
            "x86_64",
            "x86-64-v4",
            "+avx512vnni,+avx512bf16,+amx-tile,+amx-int8,+amx-bf16",
            (*_V4, "AVX512VNNI", "AVX512BF16", "AMXINT8", "AMXBF16"),
            replace(_V4_BF16, has_amx=True),
        ),
        Level("armv8-a", "aarch64", "generic", "+neon", (), _NEON),
        Level(
            "armv8.2-a-dotprod",
            "aarch64",
            "generic",
            "+neon,+dotprod",
            ("ASIMDDP",),
            replace(_NEON, dot_product="sdot"),
        ),
        Level(
            "armv8.6-a-i8mm",
            "aarch64",
            "generic",
            "+neon,+dotprod,+i8mm",
            ("ASIMDDP", "I8MM"),
            replace(_NEON, dot_product="smmla"),
        ),
        Level(
            "armv8.6-a-bf16",
            "aarch64",
            "generic",
            "+neon,+dotprod,+i8mm,+bf16",
            ("ASIMDDP", "I8MM", "BF16"),
            replace(_NEON, dot_product="smmla", bf16_product="bfmmla"),
        ),
    )
}


def host_architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def host_features() -> frozenset[str]:
    from numpy._core._multiarray_umath import __cpu_features__

    known = frozenset(name for name, present in __cpu_features__.items() if present)
    return known | {name for name, flag in _UNKNOWN_TO_NUMPY.items() if flag in _system_flags()}


@functools.cache
def _system_flags() -> frozenset[str]:
    if sys.platform == "darwin":
        return frozenset(["i8mm"] if _sysctl("hw.optional.arm.FEAT_I8MM") else [])
    try:
        with Path("/proc/cpuinfo").open() as lines:
            listed = (line for line in lines if line.startswith(("flags", "Features")))
            return frozenset(next(listed, "").split())
    except OSError:
        return frozenset()


def _sysctl(name: str) -> int:
    """Returns a number that macOS keeps, or 0."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    call = ctypes.CDLL(None).sysctlbyname
    failed = call(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return 0 if failed else value.value


def _host_l2_bytes(default: int) -> int:
    """Returns one core's share of the L2 cache."""
    if sys.platform == "darwin":  # Apple's cores share one in clusters. Level 0 is the fast ones.
        shared, cores = (_sysctl(f"hw.perflevel0.{x}") for x in ("l2cachesize", "cpusperl2"))
        return shared // max(cores, 1) or _sysctl("hw.l2cachesize") or default
    try:
        caches = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index2/size")
        return min(int(size.read_text().strip().removesuffix("K")) * _KIB for size in caches)
    except (OSError, ValueError):
        return default


def runs_here(level: Level) -> bool:
    return level.architecture == host_architecture() and host_features() >= set(level.features)


def host_level() -> Level | None:
    """Returns this machine's best level. AMX must be asked for, since no hardware has timed it."""
    return next(
        (x for x in reversed(LEVELS.values()) if runs_here(x) and not x.machine.has_amx), None
    )


def find_level(name: str) -> Level:
    """Returns a named level, or for `host` the best one here, with this machine's cache."""
    if name in LEVELS:
        return LEVELS[name]
    if "," in name:
        raise KilnError(f"only a compile takes several CPU levels. Name one, not '{name}'.")
    if name != "host":
        raise KilnError(f"unknown CPU level '{name}'. {did_you_mean(name, ['host', *LEVELS])}")
    if (level := host_level()) is None:
        raise KilnError(f"{host_architecture()} is not supported. Name a CPU level to build for.")
    l2_bytes = min(_host_l2_bytes(level.machine.l2_bytes), MOST_SCRATCH)
    return replace(level, machine=replace(level.machine, l2_bytes=l2_bytes))


def level_names(text: str) -> list[str]:
    """Reads levels that are joined by commas, and returns their names from the least capable."""
    names = [name.strip().lower() for name in str(text).split(",") if name.strip()] or [str(text)]
    by_level = {find_level(name).name: name for name in names}
    if len({LEVELS[name].architecture for name in by_level}) > 1:
        raise KilnError(
            f"the CPU levels '{text}' are of different architectures. Compile a file for each."
        )
    return [by_level[name] for name in LEVELS if name in by_level]


MOST_SCRATCH = 2048 * _KIB
# Functions that each architecture supplies to the kernels. The first returns the mode to restore.
KEEP_SUBNORMALS, RESTORE_FLOAT_MODE = "float_mode.keep_subnormals", "float_mode.restore"
ENABLE_AMX = "float_mode.enable_amx"
