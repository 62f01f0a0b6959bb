"""Dispatching a kernel on IREE's CPU workers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln.analysis.layout import Layout, locate
from torchkiln.analysis.subnormals import tolerates_flushing
from torchkiln.common.cpus import ENABLE_AMX, KEEP_SUBNORMALS, RESTORE_FLOAT_MODE, Machine
from torchkiln.dialect import Attention, BlockMatmul, Conv, GroupedMatmul, Matmul, Op, Recurrent
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.builder import create, parse_type
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cpu.partition import MOST_ROUNDS, groups_in, own_partition, workgroups_for
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.family import estimated
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Launch, Plan
from torchkiln.lowering.kernels.memory import stored_as
from torchkiln.lowering.kernels.vectors import Vectors

_FIRST_PRIVATE = 1000  # Past the number of any buffer.


def _call(name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type]) -> list[ir.Value]:
    """Calls a function that the target supplies."""
    with ir.InsertionPoint(ir.InsertionPoint.current.block.owner.operation.block):
        type = ir.FunctionType.get([x.type for x in operands], results)
        create("func.func", [], [], 1, sym_name=name, function_type=type, sym_visibility="private")
    return list(
        create("func.call", operands, results, callee=ir.FlatSymbolRefAttr.get(name)).results
    )


class CpuLaunch(Launch[Machine]):
    SETS_BODY_APART = True

    def __init__(self, hardware: Machine, op: Op) -> None:
        is_wide = isinstance(op, Conv | Matmul) and op.accumulator_dtype.bytes == 8
        super().__init__(hardware.for_64_bits() if is_wide else hardware, op)
        self.preludes: list[Callable[[Kernel], None]] = []  # What each workgroup does first.
        self._private: dict[Tensor, TensorType] = {}
        self.uses_amx = False
        self._pieces: Size = 1
        self._group = 1
        self.rounds = MOST_ROUNDS  # In which the workers share out the pieces.
        # IREE's workers flush subnormal numbers. Products keep that, as many processors are a
        # hundred times slower on such numbers, and trained weights hold them.
        products = Attention | BlockMatmul | Conv | GroupedMatmul | Matmul | Recurrent
        self._flushes = isinstance(op, products)

    @property
    def machine(self) -> Machine:
        return self.hardware

    @property
    def vectors(self) -> Vectors:
        return Vectors(self.machine.lanes, self.machine.masks, by_lane=self.machine.by_lane)

    @property
    def translation(self) -> str:
        return "pipeline = #iree_cpu.pipeline<Default>"

    def note_formulas(self, formulas: Sequence[Scalar]) -> None:
        self._flushes = self._flushes and tolerates_flushing(formulas)

    @contextlib.contextmanager
    def float_mode(self) -> Iterator[None]:
        if self.uses_amx:
            _call(ENABLE_AMX, [], [])
        if self._flushes:
            yield
            return
        saved = _call(KEEP_SUBNORMALS, [], [parse_type("i64")])
        yield
        _call(RESTORE_FLOAT_MODE, saved, [])

    def divide_places(self, groups: Size, pieces: int = 1) -> None:
        """Divides each place in the grid into `groups` of `pieces`.

        The body does those in `kernel.run`.
        """
        self._pieces, self._group = groups * pieces, pieces
        self.note((groups, pieces))

    def private(self, tensor: Tensor) -> Operand:
        """Moves a tensor into each workgroup's scratch, where a prelude must compute it."""
        self._private[tensor] = tensor.type
        return self.input(tensor)

    def is_private(self, tensor: Tensor) -> bool:
        return tensor in self._private

    def input(
        self, source: Tensor | Plan, accepts: Callable[[Layout], bool] = lambda layout: True
    ) -> Operand:
        if self._private and isinstance(source, Tensor):
            stored, layout = locate(source)
            if stored in self._private and accepts(layout):
                binding = _FIRST_PRIVATE + list(self._private).index(stored)
                return self._operand(binding, source.dtype, layout)
        return super().input(source, accepts)

    def workgroups(self, places: Size) -> Size:
        return places * self._pieces

    def launch_grid(self, workgroups: Index) -> list[Index]:
        return [workgroups_for(workgroups, self._group, self.rounds), 1, 1]

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        for binding, type in enumerate(self._private.values(), _FIRST_PRIVATE):
            memory = kernel.scratch(stored_as(type.dtype), estimated(type.count))
            kernel.memories[binding] = replace(memory, dtype=type.dtype)
        for prelude in self.preludes:
            prelude(kernel)
        each = kernel.size(self._pieces)
        if places == each == 1:
            yield 0
            return
        first, stop = own_partition(kernel.size(places) * each, self._group, self.rounds)
        if each == 1:
            yield from loop(first, stop)
            return
        for _ in if_below(first, stop):
            for place, run in groups_in((first, stop), each):
                kernel.run = run
                yield place
