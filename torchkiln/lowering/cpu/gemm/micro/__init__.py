"""Micro-kernels: the multiply-add instruction of a register tile, and the form of its operands."""

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import I8, U8
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.gemm.micro.floats import Fma
from torchkiln.lowering.cpu.gemm.micro.integers import integer_kernel
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.register_tile import WIDENING_REGISTERS


def micro_kernel_for(machine: Machine, inputs: Tensor, weight: Tensor) -> MicroKernel:
    if inputs.dtype in (I8, U8):
        return integer_kernel(machine, inputs, weight)
    # NEON widens bytes by tables, which take registers.
    return Fma(machine, WIDENING_REGISTERS * (machine.by_lane and weight.dtype is I8))
