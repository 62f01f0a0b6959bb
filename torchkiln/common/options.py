"""The choices that shape a compile."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln.common.cpus import Machine
from torchkiln.common.errors import KilnError
from torchkiln.common.gpus import TensorCoreGpu

TARGETS = ("cpu", "cuda", "metal", "vulkan", "tosa")
DEFAULT_TIME_LIMIT = 600.0


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    cpu: str = "host"
    arch: str | None = None
    portable: bool = False
    exact: bool = False
    quantize: str | None = None
    verify: bool = True
    samples: bool = True
    cache: bool = True
    weights: str | None = None
    dump_ir: Path | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    # Schedule the kernels for another machine than the code is generated for. Tests use this.
    machine: Machine | None = None
    gpu: TensorCoreGpu | None = None

    def __post_init__(self) -> None:
        if self.quantize not in (None, "int8-weights"):
            raise KilnError(
                f"unknown quantization '{self.quantize}'. The one choice is int8-weights."
            )
        if not (isinstance(self.time_limit, int | float) and self.time_limit > 0):
            raise KilnError("the time limit must be a positive number of seconds.")
