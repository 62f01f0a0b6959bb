"""Dispatching a kernel on IREE's CPU workers."""

from collections.abc import Iterator

from torchkiln.common.cpus import Machine
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import Size, ceil_div
from torchkiln.lowering.cpu.balance import CLAIM, filled_per_claim
from torchkiln.lowering.kernels.control import if_below
from torchkiln.lowering.kernels.kernel import Kernel, workgroup_number
from torchkiln.lowering.kernels.launch import Launch
from torchkiln.lowering.kernels.vectors import Vectors


class CpuLaunch(Launch[Machine]):
    SETS_BODY_APART = True

    @property
    def machine(self) -> Machine:
        return self.hardware

    @property
    def vectors(self) -> Vectors:
        return Vectors(self.machine.lanes, self.machine.masks)

    @property
    def translation(self) -> str:
        return "pipeline = #iree_cpu.pipeline<Default>"

    def workgroups(self, places: Size) -> Size:
        filled = filled_per_claim(self.estimate(places))
        return places if filled == CLAIM else ceil_div(places, filled) * CLAIM

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        """Its own, unless it is one of the workgroups that `balance` leaves empty."""
        count, given = kernel.size(places), workgroup_number()
        if (filled := filled_per_claim(self.estimate(places))) == CLAIM:
            yield given
            return
        first = given // CLAIM * filled
        number = first + given % CLAIM
        for _ in if_below(number, minimum(first + filled, count)):
            yield number
