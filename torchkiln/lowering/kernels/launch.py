"""Plans, which are kernels as values, and the launches that collect their buffers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

import numpy as np
from torch_mlir import ir

from torchkiln.analysis.layout import Layout, destination, locate
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import I32, DType
from torchkiln.dialect import Blank, Insert, Op
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.constants import array_of, derive, weight_name
from torchkiln.ir.index import Index, index_value
from torchkiln.ir.program import current_program
from torchkiln.ir.rewrite import Replacement
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.kernels.kernel import WORKGROUP_LOCAL, Kernel, Operand, workgroup_number
from torchkiln.lowering.kernels.memory import stored_as
from torchkiln.lowering.kernels.vectors import Vectors

_Hardware = TypeVar("_Hardware")
_FIRST_PRIVATE = 1000  # Past the number of any buffer.


@dataclass(frozen=True, eq=False)
class Plan:
    """A kernel as a value: its buffers, its grid and its body.

    `body` builds the code for one place in `grid`. It runs after the ops have been erased.
    """

    name: str
    launch: Launch[Any]
    grid: Sequence[Size]
    body: Callable[[Kernel], None]
    flops: Size = 0
    at_start: bool = False  # It reads only constants, and runs once, when the module starts.
    # Whatever else changes in the program if it is chosen. It gets the kernel's results.
    finish: Callable[[list[Tensor]], Replacement] = lambda results: []

    @property
    def type(self) -> TensorType:
        return self.launch.outputs[0][1]


class PlanResult(NamedTuple):
    plan: Plan
    position: int

    @property
    def type(self) -> TensorType:
        return self.plan.launch.outputs[self.position][1]


Source = Tensor | Plan | PlanResult  # A plan stands for its first result.


class Launch(ABC, Generic[_Hardware]):
    """Collects the buffers of a kernel for `op`, and knows how `hardware` runs one."""

    SETS_BODY_APART = False  # In a function of its own, which IREE gets only when it needs it.

    def __init__(self, hardware: _Hardware, op: Op) -> None:
        self.hardware, self.op = hardware, op
        self.inputs: list[Source] = []
        self.outputs: list[tuple[Tensor | None, TensorType]] = []  # With what each replaces.
        self.tied: dict[int, int] = {}  # The outputs that are stored over inputs.
        self.traits: list[Hashable] = [op]  # All that shapes the kernel's code.
        self.schedule: Hashable = None  # Set before its family emits it.
        self.preludes: list[Callable[[Kernel], None]] = []  # What each workgroup does first.
        self.privates: dict[Tensor, TensorType] = {}
        self._retyped: dict[int, TensorType] = {}
        self.aligned = True  # Whether vectors start at multiples of their width.

    def another(self) -> Self:
        """Returns an empty launch for a further kernel of the same op and schedule."""
        other = type(self)(self.hardware, self.op)
        other.schedule = self.schedule
        return other

    def note(self, trait: Hashable) -> None:
        """Records something that shapes the code, so only kernels alike in it can share code."""
        self.traits.append(trait)

    def note_formulas(self, formulas: Sequence[Scalar]) -> None:
        """Records formulas that the kernel evaluates."""

    def input(
        self, source: Source, accepts: Callable[[Layout], bool] = lambda layout: True
    ) -> Operand:
        """Binds an input.

        It is read through its views, or copied if `accepts` refuses their layout.
        """
        stored, layout = source, Layout.contiguous(source.type.shape)
        if isinstance(source, Tensor):
            behind, seen = locate(source)
            if behind in self.privates and accepts(seen):
                binding = _FIRST_PRIVATE + list(self.privates).index(behind)
                return self._operand(binding, source.dtype, seen)
            behind, layout = (behind, seen) if accepts(seen) else (source, layout)
            stored = _whole_lines(behind)
        if stored not in self.inputs:
            self.inputs.append(stored)
        return self._operand(self.inputs.index(stored), source.type.dtype, layout)

    def input_of_words(self, matrix: Tensor) -> Operand:
        """Binds a constant matrix of bytes, to be read four at a time."""
        binding, (rows, columns) = self.input(matrix).binding, matrix.shape
        self._retyped[binding] = type = TensorType((rows, columns // I32.bytes), I32)
        return self._operand(binding, I32, Layout.contiguous(type.shape))

    def output_of_words(self, result: Tensor, word: DType, shape: tuple[int, ...]) -> Operand:
        """Binds a result whose bytes are written as integers."""
        binding = self.temporary(result.type, result).binding
        self._retyped[binding] = TensorType(shape, word)
        return self._operand(binding, word, Layout.contiguous(shape))

    def private(self, tensor: Tensor) -> Operand:
        """Moves a tensor into each workgroup's scratch, where a prelude must compute it."""
        self.privates[tensor] = tensor.type
        return self.input(tensor)

    def is_private(self, tensor: Tensor) -> bool:
        return tensor in self.privates

    def run_preludes(self, kernel: Kernel, space: str = WORKGROUP_LOCAL) -> None:
        for binding, type in enumerate(self.privates.values(), _FIRST_PRIVATE):
            memory = kernel.scratch(stored_as(type.dtype), cast(int, type.count), space)
            kernel.memories[binding] = replace(memory, dtype=type.dtype)
        for prelude in self.preludes:
            prelude(kernel)

    def output(self, result: Tensor) -> Operand:
        """Binds a result.

        It is stored straight into the layout of the views after it, if that is cheap.
        """
        end, layout = destination(result, self.vectors.lanes)
        return self.storing(end, layout)

    def storing(self, end: Tensor, layout: Layout) -> Operand:
        """Binds `end` as a result.

        If an insert makes it, the kernel writes into the insert's destination.
        """
        insert = as_kind(end.op, Insert)
        self.outputs.append((end, end.type))
        if insert is None or as_kind(insert.destination.op, Blank):
            return self._operand(-len(self.outputs), end.dtype, layout)
        binding = self.tied[len(self.outputs) - 1] = self.input(insert.destination).binding
        return self._operand(binding, end.dtype, layout)

    def temporary(self, type: TensorType, replacing: Tensor | None = None) -> Operand:
        self.outputs.append((replacing, type))
        return self._operand(-len(self.outputs), type.dtype, Layout.contiguous(type.shape))

    def updating(self, source: Source, result: Tensor | None) -> Operand:
        """Binds a result that is stored over an input. Nothing may read that input later."""
        type = source.type
        self.inputs.append(source)
        self.tied[len(self.outputs)] = len(self.inputs) - 1
        self.outputs.append((result, type if result is None else result.type))
        return self._operand(len(self.inputs) - 1, type.dtype, Layout.contiguous(type.shape))

    def _operand(self, binding: int, dtype: DType, layout: Layout) -> Operand:
        self.note((binding, dtype, layout))
        return Operand(binding, dtype, layout)

    @property
    def buffers(self) -> dict[int, TensorType]:
        fresh = {-1 - i: type for i, (_, type) in enumerate(self.outputs) if i not in self.tied}
        return {i: source.type for i, source in enumerate(self.inputs)} | fresh | self._retyped

    @property
    @abstractmethod
    def vectors(self) -> Vectors: ...

    @property
    @abstractmethod
    def translation(self) -> str:
        """The attribute that tells IREE to leave the kernel's schedule alone."""

    def check_limits(self, name: str) -> None:
        """Raises if the hardware cannot run the kernel."""

    def float_mode(self) -> AbstractContextManager[None]:
        """Returns a context that sets the floating-point mode around the kernel's code."""
        return nullcontext()

    def attributes(self) -> dict[str, Any]:
        """Returns further attributes for the kernel's function."""
        return {}

    def bind(self, binding: ir.Value, element: str, count: Index) -> ir.Value:
        operands = [binding, index_value(0), index_value(count)]
        return value_of("stream.binding.subspan", operands, parse_type(f"memref<?x{element}>"))

    def workgroups(self, places: Size) -> Size:
        return places

    def launch_grid(self, workgroups: Index) -> list[Index]:
        return [workgroups, 1, 1]

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        """Yields the numbers of the places in the grid that this workgroup takes."""
        yield workgroup_number()

    def new_kernel(self, symbols: dict[str, Index], entry: ir.Block) -> Kernel:
        return Kernel(self.vectors, symbols, entry, self.aligned)


def _whole_lines(tensor: Tensor) -> Tensor:
    """Pads a constant to whole cache lines.

    IREE packs constants 16 bytes apart, so one of odd size would misalign all after it.
    """
    array = array_of(tensor)
    is_packed_at_start = weight_name(tensor) in (current_program().weights.origins or ())
    if array is None or array.nbytes % CACHE_LINE == 0 or is_packed_at_start:
        return tensor
    padding = -array.nbytes % CACHE_LINE // array.itemsize
    return derive(
        "whole lines", [tensor], lambda x: np.concatenate([x.ravel(), np.zeros(padding, x.dtype)])
    )
