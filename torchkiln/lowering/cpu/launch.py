"""Dispatching a kernel on IREE's CPU workers."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchkiln.analysis.layout import Layout
from torchkiln.common.cpus import Machine
from torchkiln.dialect import Op
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.shares import groups_in, own_share, workgroups_for
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Launch
from torchkiln.lowering.kernels.memory import stored_as
from torchkiln.lowering.kernels.vectors import Vectors

PIECES = 256  # Enough for the largest machine, so no kernel need divide its work further.
_FIRST_PRIVATE = 1000  # Past the number of any buffer.


class CpuLaunch(Launch[Machine]):
    SETS_BODY_APART = True

    def __init__(self, hardware: Machine, op: Op) -> None:
        super().__init__(hardware, op)
        self.preludes: list[Callable[[Kernel], None]] = []  # What each workgroup does first.
        self._private: dict[int, TensorType] = {}
        self._pieces: Size = 1
        self._group = 1

    @property
    def machine(self) -> Machine:
        return self.hardware

    @property
    def vectors(self) -> Vectors:
        return Vectors(self.machine.lanes, self.machine.masks)

    @property
    def translation(self) -> str:
        return "pipeline = #iree_cpu.pipeline<Default>"

    def divide_places(self, groups: Size, pieces: int = 1) -> None:
        """Each place in the grid is `groups` of `pieces`, and the body takes `kernel.run`."""
        self._pieces, self._group = groups * pieces, pieces
        self.note((groups, pieces))

    def private(self, type: TensorType) -> Operand:
        """A tensor of static shape in each workgroup's scratch."""
        binding = _FIRST_PRIVATE + len(self._private)
        self._private[binding] = type
        return self._operand(binding, type.dtype, Layout.contiguous(type.shape))

    def workgroups(self, places: Size) -> Size:
        return places * self._pieces

    def launch_grid(self, workgroups: Index) -> list[Index]:
        return [workgroups_for(workgroups, self._group), 1, 1]

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        for binding, type in self._private.items():
            memory = kernel.scratch(stored_as(type.dtype), self.estimate(type.count))
            kernel.memories[binding] = replace(memory, dtype=type.dtype)
        for prelude in self.preludes:
            prelude(kernel)
        each = kernel.size(self._pieces)
        if places == each == 1:
            yield 0
            return
        first, stop = own_share(kernel.size(places) * each, self._group)
        if each == 1:
            yield from loop(first, stop)
            return
        for _ in if_below(first, stop):
            for place, run in groups_in((first, stop), each):
                kernel.run = run
                yield place
