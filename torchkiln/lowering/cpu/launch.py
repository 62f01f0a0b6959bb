"""Dispatching a kernel on IREE's CPU workers."""

from collections.abc import Iterator

from torchkiln.common.cpus import Machine
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.lowering.cpu.shares import groups_in, own_share, workgroups_for
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Launch
from torchkiln.lowering.kernels.vectors import Vectors

PIECES = 256  # Enough for the largest machine, so no kernel need divide its work further.


class CpuLaunch(Launch[Machine]):
    SETS_BODY_APART = True

    _pieces: Size = 1
    _group = 1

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

    def workgroups(self, places: Size) -> Size:
        return places * self._pieces

    def launch_grid(self, workgroups: Index) -> list[Index]:
        return [workgroups_for(workgroups, self._group), 1, 1]

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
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
