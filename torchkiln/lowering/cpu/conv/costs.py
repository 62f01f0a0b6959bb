"""Cost estimates, in cycles of one core, to choose among the convolution families."""

from torchkiln.common.cpus import Machine
from torchkiln.ir.sizes import ceil_div


def convolution_cycles(machine: Machine, rows: int, k_size: int, columns: int) -> float:
    """Estimates a convolution's multiplications, which mostly overlap with fetching its weights."""
    arithmetic = rows * k_size * ceil_div(columns, machine.lanes) / machine.fmas_per_cycle
    traffic = 4 * k_size * columns / machine.memory_bytes_per_cycle
    return max(arithmetic, traffic) + min(arithmetic, traffic) / 4
