"""What a module says about itself. docs/format.md specifies each field."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from torchkiln.common.generation import Generation
from torchkiln.common.signature import Signature, TensorSpec
from torchkiln.common.task import Task


@dataclass
class Stored:
    """An array in the file's data section. With no offset, it is all zeros."""

    name: str
    shape: list[int]
    dtype: str
    offset: int | None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, list(self.shape), self.dtype)


@dataclass
class Sample:
    """One call as eager PyTorch made it."""

    entry_point: str
    inputs: list[Stored]
    # Each output, or for a large one every `step`-th element, then likewise each changed input.
    expected: list[Stored]
    steps: list[int]
    tolerances: list[float]  # For each of `expected`.
    quantized: bool  # Whether 8-bit results are steps of a scale, and so need not be equal.
    follows: bool = False  # It starts from the state that the sample before left, not the first.


@dataclass
class WeightsFile:
    path: str  # Relative to the module's folder.
    size: int
    sha256: str


@dataclass
class Level:
    """The code for one CPU level. `Metadata` has these fields too, for the least capable one."""

    hardware: dict[str, Any]
    verification: dict[str, Any]
    kernels: dict[str, dict[str, Any]]
    prepared: int
    weight_places: dict[str, tuple[int, int]]
    host_program: Stored | None
    image: Stored | None = None  # Its parameters are the weights of the least capable level.


@dataclass
class Metadata:
    versions: dict[str, str]
    target: str
    # For a CPU: level, architecture and features. For a GPU: its architecture.
    hardware: dict[str, Any]
    entry_points: list[Signature]
    rewrites: dict[str, int] = field(default_factory=dict)
    kernels: dict[str, dict[str, Any]] = field(default_factory=dict)
    state: list[Stored] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    weights: WeightsFile | None = None
    verification: dict[str, Any] = field(default_factory=dict)
    prepared: int = 0  # Bytes of the weights that the module computes when it starts.
    quantization: dict[str, Any] | None = None
    generation: Generation | None = None
    task: Task | None = None
    tokenizer: Stored | None = None  # The bytes of a tokenizer.json.
    # For a CPU, what a library is made from: each weight's offset and size in the image, and the
    # compressed text of IREE's host program.
    weight_places: dict[str, tuple[int, int]] = field(default_factory=dict)
    host_program: Stored | None = None
    higher_levels: list[Level] = field(default_factory=list)
    library: str | None = None  # If the image is a shared library: the prefix of its symbols.

    @property
    def levels(self) -> list["Level | Metadata"]:
        return [self, *self.higher_levels]

    @property
    def arrays(self) -> list[Stored]:
        """Lists all that the data section holds."""
        samples = [x for sample in self.samples for x in sample.inputs + sample.expected]
        levels = [x for level in self.higher_levels for x in (level.image, level.host_program)]
        return [*self.state, *samples, *filter(None, [self.tokenizer, self.host_program, *levels])]

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Metadata":
        for sample in fields["samples"]:
            if "tolerance" in sample:  # Version 1 has one for all results.
                sample["tolerances"] = [sample.pop("tolerance")] * len(sample["expected"])
        return msgspec.convert(fields, Metadata)
