"""Packing constant weights into panels: while compiling, or when the module starts.

Panels differ between CPU levels. So a module for several stores the weights unpacked, once.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from torchkiln.analysis.layout import Layout
from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import BY_NAME
from torchkiln.dialect import Blank
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.constants import WEIGHT, array_of, constant, derive, weight_name
from torchkiln.ir.index import Index, minimum, unravel
from torchkiln.ir.program import Program, current_program
from torchkiln.ir.rewrite import Step, remove_dead_code
from torchkiln.ir.sizes import ceil_div
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.dispatch import KernelTable
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import integer


@dataclass(frozen=True)
class Packing:
    """How `[..., K, parts * N]` becomes `[..., panels, steps, columns]`, padded with zeros.

    With `groups`, the leading axes are a window's taps, and the result is
    `[groups, panels, taps × steps, columns]`.
    """

    columns: int
    parts: int = 1  # Each gets an equal share of a panel's columns.
    groups: int | None = None
    count: int = 1  # Of the neighbours along K that a step holds, as one word.
    multiple: int = 1  # Of each tap's steps.
    planar: bool = False  # The steps go by channel, then by tap.
    keeps_elements: bool = False  # A word's elements become a last axis.

    def source_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the batch, the taps, K, the groups, the parts and N."""
        leading, groups = math.prod(shape[:-2]), self.groups or 1
        outer = (1, leading) if self.groups else (leading, 1)
        return (*outer, shape[-2], groups, self.parts, shape[-1] // groups // self.parts)

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the batch, the groups, the panels, the taps, the steps, the parts and a share."""
        batch, taps, k_size, groups, parts, length = self.source_shape(shape)
        steps = ceil_div(k_size, self.count * self.multiple) * self.multiple
        inner, each = (steps, taps) if self.planar else (taps, steps), self.columns // parts
        return batch, groups, ceil_div(length, each), *inner, parts, each

    def apply(self, array: np.ndarray) -> np.ndarray:
        shape = self.packed_shape(array.shape)
        source = array.reshape(self.source_shape(array.shape)).transpose(0, 3, 1, 2, 4, 5)
        packed = np.zeros((*shape, self.count), array.dtype)
        by_tap = packed.swapaxes(3, 4) if self.planar else packed
        for panel, place in np.ndindex(shape[2], self.count):
            piece = source[:, :, :, place :: self.count, :, panel * shape[-1] :][..., : shape[-1]]
            by_tap[:, :, panel, :, : piece.shape[3], :, : piece.shape[5], place] = piece
        outer = (self.groups,) if self.groups else array.shape[:-2]
        packed = packed.reshape(*outer, shape[2], shape[3] * shape[4], self.columns, self.count)
        if self.keeps_elements:
            return packed
        return (packed.view(f"i{self.count * array.itemsize}") if self.count > 1 else packed)[
            ..., 0
        ]


def pack_constant(
    packing: Packing, *sources: Tensor, matrix_of: Callable[..., np.ndarray] = np.asarray
) -> Tensor:
    """Returns a packed constant. `matrix_of` makes the matrix from the sources' arrays."""
    packed = derive((packing, matrix_of), sources, lambda *x: packing.apply(matrix_of(*x)))
    origins, name = current_program().weights.origins, weight_name(packed)
    if origins is not None and name and name not in origins:
        matrix = functools.cache(functools.partial(matrix_of, *map(array_of, sources)))
        origins[name] = (packing, matrix)
    return packed


def _plan(machine: Machine, packing: Packing, matrix: np.ndarray, packed: Tensor) -> Plan:
    """Builds a kernel that does what `Packing.apply` does. It moves bits, whatever their type."""
    source_shape, shape = packing.source_shape(matrix.shape), packing.packed_shape(matrix.shape)
    bits, each, length = 8 * matrix.itemsize, shape[-1], source_shape[-1]
    word = BY_NAME[f"i{bits * packing.count}"]
    launch = CpuLaunch(machine, Blank(types=(packed.type,)))
    launch.traits[:], launch.aligned = [packing, matrix.shape], False
    elements = constant(matrix.view(f"{'u' if packing.count > 1 else 'i'}{matrix.itemsize}"))
    source = replace(launch.input(elements), layout=Layout.contiguous(source_shape))
    target = launch.output_of_words(packed, word, shape)

    def body(kernel: Kernel) -> None:
        (batch, group, panel), vectors, k_size = kernel.place, kernel.vectors, source_shape[2]

        def word_at(tap: Index, step: Index, part: Index, column: Index) -> Scalar:
            total = number(0, word)
            for place in range(packing.count):
                k = step * packing.count + place
                position = [batch, tap, minimum(k, k_size - 1), group, part, column]
                offset = kernel[source].at.offset(position)
                value = kernel[source].memory.load(offset, vectors.mask(length - column))
                total |= select(integer(k) < k_size, value.to(word) << place * bits, 0)
            return total

        for row in loop(0, math.prod(shape[3:6])):
            first, second, part = unravel(row, shape[3:6])
            tap, step = (second, first) if packing.planar else (first, second)
            for at in range(0, each, vectors.lanes):
                offset = kernel[target].at.offset([batch, group, panel, first, second, part, at])
                value = word_at(tap, step, part, panel * each + at)
                kernel[target].memory.store(offset, value, vectors.mask(each - at))

    return Plan("pack_weights", launch, shape[:3], body, at_start=True)


def _record_origins(program: Program) -> None:
    program.weights.origins = {}


def _pack_at_start(machine: Machine, table: KernelTable, program: Program) -> None:
    origins = program.weights.origins or {}
    for op in [op for op in program.statements if op.name == WEIGHT]:
        if origin := origins.get(weight_name(packed := Tensor(op.result)) or ""):
            with ir.InsertionPoint(op), op.location:
                table.dispatch(_plan(machine, origin[0], origin[1](), packed))
    remove_dead_code(program)


def steps_for(machine: Machine, table: KernelTable) -> tuple[Step, Step]:
    """Returns the steps that go before and after the choice of kernels."""
    defer = functools.partial(_pack_at_start, machine, table)
    return (
        Step("record-packings", "Note how each packed weight is made", _record_origins),
        Step("pack-at-start", "Pack the weights when the module starts", defer),
    )
