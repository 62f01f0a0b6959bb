"""Micro-kernels: the multiply-add instruction of a register tile, and the form of its operands."""

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import BF16, I8, U8
from torchkiln.dialect import Conv, Matmul
from torchkiln.ir.constants import array_of
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.gemm.micro.amx import amx_kernel
from torchkiln.lowering.cpu.gemm.micro.bf16 import bf16_kernel
from torchkiln.lowering.cpu.gemm.micro.floats import Fma
from torchkiln.lowering.cpu.gemm.micro.integers import integer_kernel
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.register_tile import WIDENING_REGISTERS

_NARROW = ((I8, I8), (U8, I8), (BF16, BF16))
_AMX_DEPTHS, _LEAST_AMX_ROWS = range(32, 8193), 4


def micro_kernel_for(machine: Machine, op: Matmul | Conv) -> MicroKernel:
    inputs, weight = (op.lhs, op.rhs) if isinstance(op, Matmul) else (op.input, op.weight)
    if 0 in (*inputs.shape, *weight.shape):
        raise NoMatch("an operand is empty")
    array = array_of(weight)
    # Dot products need constant weights, and a few whole rows in scratch.
    fits = isinstance(op, Conv) or (
        weight.rank == 2 and weight.shape[0] in range(machine.l2_bytes // 16 + 1)
    )
    if array is not None and fits and (inputs.dtype, weight.dtype) in _NARROW:
        if machine.has_amx and _fills_tiles(op, weight):
            return amx_kernel(machine, inputs.dtype)
        if not inputs.dtype.is_float:
            return integer_kernel(machine, inputs.dtype, array)
        if machine.bf16_product:
            return bf16_kernel(machine)
    # NEON widens bytes by tables, and an integer product needs a register before it is added.
    is_plain = op.accumulator_dtype.is_float and not (machine.by_lane and weight.dtype is I8)
    return Fma(machine, 0 if is_plain else WIDENING_REGISTERS, op.accumulator_dtype)


def _fills_tiles(op: Matmul | Conv, weight: Tensor) -> bool:
    """Returns whether AMX would spend little on padding. A convolution's tiles keep to one line."""
    rows = product(op.type.shape[:-1]) if isinstance(op, Matmul) else op.type.shape[-2]
    has_few_parts = isinstance(op, Conv) or op.parts <= 2
    return weight.shape[-2] in _AMX_DEPTHS and rows not in range(_LEAST_AMX_ROWS) and has_few_parts
