"""Kernel families, which keep the choice of a schedule apart from the code that follows it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import ClassVar, Generic, TypeVar

from torchkiln.ir.program import current_program
from torchkiln.ir.sizes import Size, estimate
from torchkiln.lowering.kernels.launch import Plan

_Schedule = TypeVar("_Schedule", bound=Hashable)


class Family(ABC, Generic[_Schedule]):
    """One algorithm, such as Winograd convolution, for one op on one machine.

    A schedule is a frozen dataclass of all that the algorithm leaves open: tiles, blocks, unrolling
    and prefetches. It changes a kernel's speed and the order of its sums, and nothing else.
    """

    NAME: ClassVar[str]

    @abstractmethod
    def schedules(self) -> Iterable[_Schedule]:
        """Lists the legal schedules, best guess first. A compile by default reads only that one."""

    def cycles(self, schedule: _Schedule) -> float:
        """Estimates the run time. Only families that compete for the same op need to."""
        return 0

    @abstractmethod
    def emit(self, schedule: _Schedule) -> Plan:
        """Builds the kernel for any listed schedule. It is called at most once."""


def estimated(size: Size) -> int:
    """Returns a size's value in the example inputs, or 1 if that is less."""
    return max(estimate(size, current_program().sizes.examples), 1)


def at_least_if_dynamic(size: Size, least: int) -> int:
    """Returns the size to schedule for. The example may be far smaller than real inputs."""
    return size if isinstance(size, int) else max(estimated(size), least)
