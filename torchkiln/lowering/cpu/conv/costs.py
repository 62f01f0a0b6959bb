"""Cost estimates, in cycles of one core, to choose among the convolution families."""

from torchkiln.common.cpus import Machine
from torchkiln.ir.sizes import ceil_div

_CYCLES_PER_TRANSFORMED_VECTOR = 3


def convolution_cycles(machine: Machine, rows: int, k_size: int, columns: int) -> float:
    """Estimates a convolution's multiplications, which mostly overlap with fetching its weights."""
    arithmetic = rows * k_size * ceil_div(columns, machine.lanes) / machine.fmas_per_cycle
    traffic = 4 * k_size * columns / machine.memory_bytes_per_cycle
    return max(arithmetic, traffic) + min(arithmetic, traffic) / 4


def winograd_cycles(
    machine: Machine, tiles: int, points: int, inputs: int, k_size: int, outputs: int
) -> float:
    """Estimates the transforms of all `inputs` and `outputs`, and the products between them."""
    vectors = ceil_div(inputs, machine.lanes) + ceil_div(outputs, machine.lanes)
    transforms = tiles * points * vectors * _CYCLES_PER_TRANSFORMED_VECTOR
    return convolution_cycles(machine, tiles, points * k_size, outputs) + transforms
