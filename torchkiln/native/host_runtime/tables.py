"""The constant tables that describe a library's model to its runtime."""

from dataclasses import dataclass
from typing import Any

from torchkiln.native.host_runtime.language import global_struct

DYNAMIC = -1
NOWHERE = -1


@dataclass
class Spec:
    dtype: int
    item_bytes: int
    rank: int
    shape: list[int]


@dataclass
class Input:
    spec: Spec
    # The errors' texts. Only an input that the model changes has the last.
    wrong_dtype: str
    wrong_shape: str
    no_data: str
    shares_memory: str | None


@dataclass
class Result:
    spec: Spec
    replaces: int  # The position of the input or the state whose new value it is, or NOWHERE.


@dataclass
class Entry:
    """An entry point. Its function's arguments and results are in the order of its signature."""

    number: int
    input_count: int
    inputs: list[Input]
    state_count: int
    state: list[int]
    output_count: int
    result_count: int
    results: list[Result]
    status: int  # The position of the result that says which check failed, or NOWHERE.
    checks: list[str]
    overwrites_state: bool


@dataclass
class StateTensor:
    spec: Spec
    bytes: int
    first_value: Any  # Null stands for zeros.


@dataclass
class Feature:
    """Bits that must be set in a register of `cpuid`, or on Arm in a word of `getauxval`."""

    leaf: int
    subleaf: int
    register: int
    mask: int


@dataclass
class Level:
    feature_count: int
    features: list[Feature]
    start: Any  # The function that prepares the weights.
    functions: list[Any]  # By entry point.


@dataclass
class WeightsFile:
    path: str  # From the library's folder.
    bytes: int
    checksum: int
    unreadable: str
    damaged: str


@dataclass
class Program:
    level_count: int
    levels: list[Level]  # From the least capable.
    no_level: str
    entries: list[Entry]
    most_tensors: int  # Among any function's arguments, or its results.
    state_count: int
    state: list[StateTensor]
    spoiled: str
    weights: WeightsFile | None


program: Program = global_struct("program", Program)
