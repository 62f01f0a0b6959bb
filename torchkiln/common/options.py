"""The choices that shape a compile."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.common.cpus import Machine
from torchkiln.common.errors import KilnError
from torchkiln.common.gpus import Gpu
from torchkiln.common.schedules import Picker

TARGETS = ("cpu", "cuda", "metal", "vulkan", "tosa")
TASKS = ("generate", "classify", "embed", "features")
QUANTIZATIONS = ("int8", "int8-weights", "int4-weights")
PRECISIONS = ("f16", "bf16", "tf32")
DEFAULT_TIME_LIMIT = 600.0


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    cpu: str = "host"
    arch: str | None = None
    portable: bool = False
    exact: bool = False
    quantize: str | None = None
    precision: str | None = None
    verify: bool = True
    samples: bool = True
    cache: bool = True
    weights: str | None = None
    dump_ir: Path | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    # The cache's key holds the schedules that these lead to, so their reprs are left out.
    tune: float | None = field(default=None, repr=False)
    schedules: Path | None = field(default=None, repr=False)
    picker: Picker | None = field(default=None, repr=False, compare=False)
    verify_each: bool = False  # Check the IR after each pass.
    # Schedule the kernels for another machine than the code is generated for. Tests use this.
    machine: Machine | None = None
    gpu: Gpu | None = None
    # The target that this CPU build is checked in place of, and so must round as.
    stands_in_for: str | None = None
    rounds_for: Machine | None = None  # If that target is another CPU, or the module has several.
    # Keep the weights in a form that every CPU level shares, and pack them when the module starts.
    packs_at_start: bool = False

    @property
    def rounds_as_cpu(self) -> bool:
        return (self.stands_in_for or self.target) == "cpu"

    @property
    def roundings(self) -> dict[str, str]:
        """The choices that trade accuracy away."""
        chosen = {"quantize": self.quantize, "precision": self.precision}
        return {name: choice for name, choice in chosen.items() if choice}

    def __post_init__(self) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            raise KilnError(
                f"unknown quantization '{self.quantize}'. Choose from {', '.join(QUANTIZATIONS)}."
            )
        if self.precision not in (None, *PRECISIONS):
            raise KilnError(f"unknown precision '{self.precision}'. Choose f16, bf16 or tf32.")
        if self.precision == "tf32" and (self.stands_in_for or self.target) != "cuda":
            raise KilnError("only the target cuda has TF32. Choose f16, or leave precision out.")
        if self.precision == "bf16" and self.target in ("metal", "vulkan"):
            raise KilnError(f"the target {self.target} has no bf16 arithmetic. Choose f16.")
        if not (isinstance(self.time_limit, int | float) and self.time_limit > 0):
            raise KilnError("the time limit must be a positive number of seconds.")
        is_number = isinstance(self.tune, int | float) and not isinstance(self.tune, bool)
        if self.tune is not None and not (is_number and 0 < self.tune < math.inf):
            raise KilnError(f"tune must be a positive number of seconds, not {self.tune!r}.")
