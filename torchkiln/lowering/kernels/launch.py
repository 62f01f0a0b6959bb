"""Defining a kernel once, and dispatching it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np
from torch_mlir import ir

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import DType
from torchkiln.dialect import Op
from torchkiln.dialect.scalar import Scalar, walk
from torchkiln.ir.builder import create, for_iree, parse_type, segments, value_of
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.index import Index, RuntimeIndex, index_value, materialize, unravel
from torchkiln.ir.locations import source_line
from torchkiln.ir.program import Dispatch, current_program
from torchkiln.ir.rewrite import Replacement, replace_uses
from torchkiln.ir.sizes import Size, estimate, product, symbol
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.bridge import Sizes, from_builtin, to_builtin
from torchkiln.lowering.kernels.layout import Groups, Layout, destination, locate
from torchkiln.lowering.kernels.memory import Addressing, Buffer, Memory, stored_as
from torchkiln.lowering.kernels.vectors import Vectors, held_as

_Hardware = TypeVar("_Hardware")


@dataclass(frozen=True)
class Operand:
    """One of a kernel's buffers, seen through a layout."""

    binding: int  # Results count from the end: -1 is the first.
    dtype: DType
    layout: Layout

    def grouped(self, groups: Groups) -> Operand:
        return Operand(self.binding, self.dtype, self.layout.grouped(groups))


class Library(Generic[_Hardware]):
    """The kernels of one module."""

    def __init__(self, hardware: _Hardware, launch: type[Launch[_Hardware]]) -> None:
        self.hardware, self._launch = hardware, launch
        self.names: dict[Hashable, str] = {}

    def rule(self, lower: Callable[[Any, Any], Replacement]) -> Callable[[Op], Replacement]:
        """`lower` takes the op and a new launch."""
        return lambda op: lower(op, self._launch(self, op))


class Kernel:
    """What the body of a kernel builds with."""

    def __init__(
        self, vectors: Vectors, symbols: dict[str, Index], entry: ir.Block, aligned: bool
    ) -> None:
        self.vectors, self._symbols, self._entry, self._aligned = vectors, symbols, entry, aligned
        self.memories: dict[int, Memory] = {}
        self.place: list[Index] = []  # This workgroup's position in the grid.

    def size(self, size: Size) -> Index:
        return materialize(size, self._symbols.__getitem__)

    def addressing(self, layout: Layout) -> Addressing:
        return Addressing(layout, self.size, self.vectors, self._aligned)

    def __getitem__(self, operand: Operand) -> Buffer:
        return Buffer(self.memories[operand.binding], self.addressing(operand.layout))

    def scratch(
        self, dtype: DType, count: int, space: str = "#iree_codegen.workgroup_local"
    ) -> Memory:
        """Memory of this workgroup's own. Worker stacks are too small to hold it."""
        count += -count % (CACHE_LINE // dtype.bytes)
        type = parse_type(f"memref<{count}x{held_as(dtype)}, {space}>")
        with ir.InsertionPoint.at_block_begin(self._entry):
            memref = value_of(
                "memref.alloc", [], type, alignment=CACHE_LINE, operandSegmentSizes=segments(0, 0)
            )
        return Memory(memref, dtype, self.vectors)


class Launch(ABC, Generic[_Hardware]):
    """Collects a kernel's operands, then dispatches it in place of `op`."""

    def __init__(self, library: Library[_Hardware], op: Op) -> None:
        self.library, self.op = library, op
        self._inputs: list[Tensor] = []
        self._outputs: list[tuple[Tensor | None, TensorType]] = []
        self._tied: dict[int, int] = {}
        self._traits: list[Hashable] = []  # What shapes the kernel, besides `op`.
        self.aligned = True  # Whether vectors start at multiples of their width.

    @property
    @abstractmethod
    def vectors(self) -> Vectors: ...

    @property
    @abstractmethod
    def _pipeline(self) -> str:
        """Tells IREE to leave the kernel's schedule alone."""

    def _attributes(self) -> dict[str, Any]:
        """For the kernel's function."""
        return {}

    def _bind(self, binding: ir.Value, element: str, count: Index) -> ir.Value:
        operands = [binding, index_value(0), index_value(count)]
        return value_of("stream.binding.subspan", operands, parse_type(f"memref<?x{element}>"))

    def _workgroups(self, places: Size) -> Size:
        return places

    def _launch_grid(self, workgroups: Index) -> list[Index]:
        return [workgroups, 1, 1]

    def _own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        """The numbers of the places in the grid that this workgroup takes."""
        yield workgroup_number()

    def _kernel(self, symbols: dict[str, Index], entry: ir.Block) -> Kernel:
        return Kernel(self.vectors, symbols, entry, self.aligned)

    def another(self) -> Self:
        return type(self)(self.library, self.op)

    def note(self, trait: Hashable) -> None:
        """A choice that shapes the kernel, so that only kernels that share it can share code."""
        self._traits.append(trait)

    def absorb(self, op: Op) -> None:
        """Note another op that the kernel computes, so that only its like can share the code."""
        self.note(_fingerprint(op))

    def estimate(self, size: Size) -> int:
        return max(estimate(size, current_program().examples), 1)

    def input(
        self, tensor: Tensor, accepts: Callable[[Layout], bool] = lambda layout: True
    ) -> Operand:
        """Read through views, unless `accepts` refuses the layout. Then the view is copied."""
        stored, layout = locate(tensor)
        if not accepts(layout):
            stored, layout = tensor, Layout.contiguous(tensor.shape)
        stored = _whole_lines(stored)
        if stored not in self._inputs:
            self._inputs.append(stored)
        return self._operand(self._inputs.index(stored), tensor.dtype, layout)

    def output(self, result: Tensor) -> Operand:
        """Store a result, straight into the layout of the views that follow it if that is cheap."""
        end, layout = destination(result, self.vectors.lanes)
        self._outputs.append((end, end.type))
        return self._operand(-len(self._outputs), result.dtype, layout)

    def temporary(self, type: TensorType, replacing: Tensor | None = None) -> Operand:
        self._outputs.append((replacing, type))
        return self._operand(-len(self._outputs), type.dtype, Layout.contiguous(type.shape))

    def updating(self, tensor: Tensor, result: Tensor | None) -> Operand:
        """Store a result over an input. Nothing may read that input later."""
        self._inputs.append(tensor)
        self._tied[len(self._outputs)] = len(self._inputs) - 1
        self._outputs.append((result, tensor.type if result is None else result.type))
        return self._operand(len(self._inputs) - 1, tensor.dtype, Layout.contiguous(tensor.shape))

    def _operand(self, binding: int, dtype: DType, layout: Layout) -> Operand:
        self.note((binding, dtype, layout))
        return Operand(binding, dtype, layout)

    def run(
        self, name: str, grid: Sequence[Size], body: Callable[[Kernel], None], flops: Size = 0
    ) -> list[Tensor]:
        """Dispatch `body` for each place in `grid`, and return the stored results."""
        types = [tensor.type for tensor in self._inputs] + [type for _, type in self._outputs]
        key = (name, _fingerprint(self.op), tuple(types), tuple(self._traits), tuple(grid))
        symbols = sorted(set(re.findall(r"\bs\d+\b", repr(key))))
        if key not in self.library.names:
            self.library.names[key] = (
                f"{re.sub(r'[^a-z0-9]+', '_', name)}_{len(self.library.names)}"
            )
            self._define(self.library.names[key], symbols, grid, body)
        kernel = self.library.names[key]
        workgroups = self._workgroups(product(grid))
        results = self._dispatch(kernel, symbols, workgroups)
        traffic = sum(type.count * type.dtype.bytes for type in types)
        line = source_line(ir.Location.current)
        dispatch = Dispatch(name, line, str(flops), str(traffic))
        current_program().dispatches.setdefault(kernel, dispatch)
        if estimate(workgroups, current_program().examples):  # Some run only for other sizes.
            current_program().launches.append(dispatch)
        for (old, _), new in zip(self._outputs, results):
            if old is not None:
                replace_uses(old, new)
        return results

    def _dispatch(self, kernel: str, symbols: list[str], workgroups: Size) -> list[Tensor]:
        sizes = Sizes()
        stored = [type for _, type in self._outputs]
        arguments = [to_builtin(tensor) for tensor in self._inputs]
        arguments += [index_value(sizes(symbol(name))) for name in symbols]
        input_sizes = [size for tensor in self._inputs for size in sizes.dynamic(tensor.shape)]
        output_sizes = [size for type in stored for size in sizes.dynamic(type.shape)]
        tied = [
            ir.IntegerAttr.get(parse_type("index"), self._tied.get(i, -1))
            for i in range(len(stored))
        ]
        op = create(
            "flow.dispatch",
            [index_value(sizes(workgroups)), *arguments, *input_sizes, *output_sizes],
            [type.builtin for type in stored],
            entry_points=[ir.SymbolRefAttr.get([kernel, kernel])],
            operandSegmentSizes=segments(1, len(arguments), len(input_sizes), len(output_sizes)),
            tied_operands=tied,
        )
        return [from_builtin(result, type) for result, type in zip(op.results, stored)]

    @property
    def _buffers(self) -> dict[int, TensorType]:
        fresh = {-1 - i: type for i, (_, type) in enumerate(self._outputs) if i not in self._tied}
        return {i: tensor.type for i, tensor in enumerate(self._inputs)} | fresh

    def _define(
        self,
        name: str,
        symbols: list[str],
        grid: Sequence[Size],
        body: Callable[[Kernel], None],
    ) -> None:
        index, binding = parse_type("index"), parse_type("!stream.binding")
        buffers, given = self._buffers, len(self._inputs)
        parameters = [binding] * given + [index] * len(symbols) + [binding] * (len(buffers) - given)
        with ir.InsertionPoint.at_block_begin(current_program().module.body), ir.Location.unknown():
            executable = create(
                "stream.executable", [], [], 1, sym_name=name, sym_visibility="private"
            )
        with ir.InsertionPoint(executable.regions[0].blocks.append()):
            reference = ir.FlatSymbolRefAttr.get(name)
            export = create(
                "stream.executable.export", [], [], 1, sym_name=name, function_ref=reference
            )
            counter = export.regions[0].blocks.append(index)
            with ir.InsertionPoint(counter):
                counts = self._launch_grid(RuntimeIndex(counter.arguments[0]))
                create("stream.return", [index_value(count) for count in counts])
            inner = create("builtin.module", [], [], 1)
            create("stream.executable.end")
        with ir.InsertionPoint(inner.regions[0].blocks.append()):
            type = ir.FunctionType.get(parameters, [])
            hands_off = for_iree("iree_codegen", f"translation_info<pipeline = {self._pipeline}>")
            function = create(
                "func.func",
                [],
                [],
                1,
                sym_name=name,
                function_type=type,
                translation_info=hands_off,
                **self._attributes(),
            )
        entry = function.regions[0].blocks.append(*parameters)
        with ir.InsertionPoint(entry):
            values = [
                RuntimeIndex(argument) for argument in entry.arguments if argument.type == index
            ]
            kernel = self._kernel(dict(zip(symbols, values)), entry)
            bindings = [argument for argument in entry.arguments if argument.type == binding]
            for (slot, held), argument in zip(buffers.items(), bindings):
                memref = self._bind(
                    argument, held_as(stored_as(held.dtype)), kernel.size(held.count)
                )
                kernel.memories[slot] = Memory(memref, held.dtype, kernel.vectors)
            for number in self._own_places(kernel, product(grid)):
                places = unravel(number, [kernel.size(size) for size in grid])
                kernel.place = [0 if size == 1 else place for size, place in zip(grid, places)]
                body(kernel)
            create("func.return")


def workgroup_number() -> RuntimeIndex:
    index = parse_type("index")
    along_x = ir.IntegerAttr.get(index, 0)
    return RuntimeIndex(value_of("stream.dispatch.workgroup.id", [], index, dimension=along_x))


def _whole_lines(tensor: Tensor) -> Tensor:
    """IREE packs constants 16 bytes apart, so one of odd size would misalign all after it."""
    array = array_of(tensor)
    if array is None or array.nbytes % CACHE_LINE == 0:
        return tensor
    padding = -array.nbytes % CACHE_LINE // array.itemsize
    return derive(
        "whole lines", [tensor], lambda x: np.concatenate([x.ravel(), np.zeros(padding, x.dtype)])
    )


def _fingerprint(op: Op) -> Hashable:
    """All of an op that can shape its kernel, without which tensors it names."""
    tensors: dict[Tensor, int] = {}

    def describe(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return tensors.setdefault(value, len(tensors)), value.type
        if isinstance(value, Scalar):
            nodes = {node: position for position, node in enumerate(walk([value]))}
            return tuple(
                (node.op, node.dtype, describe(node.detail), *(nodes[x] for x in node.operands))
                for node in nodes
            )
        return tuple(map(describe, value)) if isinstance(value, tuple) else repr(value)

    return op.NAME, op.types, tuple(describe(getattr(op, name)) for name in op.FIELDS)
