"""The choices that shape a compile."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln.common.cpus import Machine

TARGETS = ("cpu", "cuda", "metal", "vulkan")
DEFAULT_TIME_LIMIT = 600.0


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    cpu: str = "host"
    arch: str | None = None
    portable: bool = False
    exact: bool = False
    verify: bool = True
    samples: bool = True
    weights: str | None = None
    dump_ir: Path | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    # Schedule the kernels for another machine than the code is generated for. Tests use this.
    machine: Machine | None = None
