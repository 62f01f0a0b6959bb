"""Estimates in cycles of one core, to choose among a convolution's plans."""

from torchkiln.common.cpus import Machine

FMAS_PER_CYCLE = 2
_WEIGHT_BYTES_PER_CYCLE = 8  # From memory, where a model's weights are by their next use.


def convolution_cycles(machine: Machine, rows: int, depth: int, columns: int) -> float:
    """For its products, which mostly overlap with fetching its weights."""
    arithmetic = rows * depth * -(-columns // machine.lanes) / FMAS_PER_CYCLE
    traffic = 4 * depth * columns / _WEIGHT_BYTES_PER_CYCLE
    return max(arithmetic, traffic) + min(arithmetic, traffic) / 4
