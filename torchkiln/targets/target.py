"""The targets."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchkiln.common.cpus import Level, find_level
from torchkiln.common.dtypes import F64, DType
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.options import TARGETS

__all__ = ["TARGETS", "Target", "find_target"]


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]
    hardware: Mapping[str, Any]
    level: Level | None = None  # For a CPU.
    lacks: frozenset[DType] = frozenset()
    notes: tuple[str, ...] = ()
    module_attributes: Mapping[str, str] = field(default_factory=dict)


def _cpu(name: str) -> Target:
    level = find_level(name)
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={level.architecture}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={level.llvm_cpu}",
        *([f"--iree-llvmcpu-target-cpu-features={level.llvm_features}"] if level.llvm_features else []),
        "--iree-llvmcpu-debug-symbols=false",
        # What NumPy guarantees, so that its arrays need no copy.
        "--iree-stream-resource-min-offset-alignment=16",
        "--iree-stream-resource-memory-model=unified",
    )
    hardware = {"cpu": level.name, "architecture": level.architecture, "features": list(level.features)}
    return Target("cpu", flags, hardware, level)


def find_target(name: str, cpu: str = "host", arch: str | None = None) -> Target:
    if name not in TARGETS:
        raise KilnError(f"unknown target '{name}'. {did_you_mean(str(name), TARGETS)}")
    return _cpu(cpu)
