"""Winograd's method for an int8 convolution, on a CPU that has no 8-bit dot product.

There, products of 16 bits are about as fast as those of 8. The transforms are therefore done in 16
bits, where they are exact, and a 3×3 window needs up to four times fewer products.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from torchkiln.common.dtypes import F32, I8, I16, I32, U8
from torchkiln.dialect import Conv
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import minimum
from torchkiln.ir.sizes import ceil_div, product, round_up
from torchkiln.lowering.cpu.conv import winograd_weights
from torchkiln.lowering.cpu.conv.costs import winograd_cycles
from torchkiln.lowering.cpu.conv.direct import static_weight_shape
from torchkiln.lowering.cpu.conv.patches import has_contiguous_channels
from torchkiln.lowering.cpu.conv.winograd_forms import IntegerForm
from torchkiln.lowering.cpu.conv.winograd_tiles import Points, WinogradTiling
from torchkiln.lowering.cpu.gemm.micro.dot_products import words_of
from torchkiln.lowering.cpu.gemm.micro.integers import Pmaddwd
from torchkiln.lowering.cpu.gemm.packing import Packing, pack_constant
from torchkiln.lowering.cpu.gemm.register_tile import Panel, TileShape, accumulate, pitch_for
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import Vectors

_ROWS_OF_TILES = (3, 2, 4, 1)  # That pass over a weight.
_LEAST_BLOCKS = 8  # With fewer, workers divide the weights too, and each transforms the block.
_SHARED_ROUNDS = 3  # So that a worker repeats that transform only a few times.


@dataclass(frozen=True)
class IntegerWinogradSchedule:
    span: int  # Input pixels along each side of a Winograd tile.
    tile: TileShape  # Each of its rows is one Winograd tile.
    block: int  # Winograd tiles that share a pass over the weights.
    keeps_blocks: bool


def match(op: Conv, launch: CpuLaunch) -> IntegerWinograd | None:
    is_plain = {*op.stride, *op.dilation, op.groups} == {1} and op.window == (3, 3)
    is_narrow = op.input.dtype in (U8, I8) and op.weight.dtype is I8
    weight = array_of(op.weight)
    if not (is_plain and is_narrow) or weight is None or launch.machine.sums_four_products:
        return None
    return IntegerWinograd(op, launch, weight)


class IntegerWinograd(Family[IntegerWinogradSchedule]):
    NAME = "winograd_int8"

    def __init__(self, op: Conv, launch: CpuLaunch, weight: np.ndarray) -> None:
        self.op, self.launch, self.machine = op, launch, launch.machine
        *_, self.inputs, self.outputs = static_weight_shape(op)
        self.micro = Pmaddwd(self.machine, I16)
        self.steps = ceil_div(self.inputs, 2)
        self.pitch = round_up(self.steps, self.machine.lanes)  # In words, as `_held` is.
        low, high = op.input.dtype.limits
        ups, downs = (
            np.maximum(sign * weight.astype(np.int64), 0).sum((0, 1, 2)) for sign in (1, -1)
        )
        self._largest_sum = np.maximum(ups * high - downs * low, downs * high - ups * low).max()

    def _tiling(self, span: int) -> WinogradTiling:
        return WinogradTiling(self.op, IntegerForm(span, 3), IntegerForm(span, 3, is_last=True))

    def _held(self, span: int) -> int:
        return pitch_for(span**2 * self.pitch)

    def _cycles(self, span: int) -> float:
        count = estimated(product(self._tiling(span).grid))
        return winograd_cycles(self.machine, count, span**2, self.inputs, self.inputs, self.outputs)

    def cycles(self, schedule: IntegerWinogradSchedule) -> float:
        return self._cycles(schedule.span)

    def schedules(self) -> Iterator[IntegerWinogradSchedule]:
        exact = (x for x in IntegerForm.SPANS if self._largest_sum < IntegerForm(x, 3).limit)
        spans, tiles = sorted(exact, key=self._cycles), self.micro.tiles(self.outputs)
        for span, tile, rows in itertools.product(spans, tiles, _ROWS_OF_TILES):
            count, block = product(self._tiling(span).grid), rows * tile.rows
            if isinstance(count, int):
                block = ceil_div(count, ceil_div(count, block))
            words = block * (self._held(span) + span**2 * tile.columns)
            if words * I32.bytes <= self.machine.l2_bytes:
                keeps_blocks = estimated(count) >= _LEAST_BLOCKS * block
                best = IntegerWinogradSchedule(span, tile.shape, block, keeps_blocks)
                yield from (best, replace(best, keeps_blocks=not keeps_blocks))

    def emit(self, schedule: IntegerWinogradSchedule) -> Plan:
        op, launch, block = self.op, self.launch, schedule.block
        tiling, tile = self._tiling(schedule.span), self.micro.tile(schedule.tile)
        count, panels = product(tiling.grid), ceil_div(self.outputs, tile.columns)
        image = launch.input(op.input, has_contiguous_channels)
        pairs = Packing(tile.columns, groups=1, count=2, keeps_elements=True)
        packed = pack_constant(pairs, op.weight)
        weights = launch.input(winograd_weights.plan(packed, launch, tiling, by_point=False))
        epilogue = Epilogue(launch, op, each_axis(op.type.rank))
        held, summed = self._held(schedule.span), pitch_for(tiling.points * tile.columns)
        panel_size, sharers = self.steps * tile.columns, tile.count(block)
        ahead = max(panel_size, self.machine.prefetch_bytes // F32.bytes)
        if schedule.keeps_blocks:
            launch.divide_places(1, panels)
        else:
            launch.divide_places(panels)
            launch.rounds = _SHARED_ROUNDS

        def body(kernel: Kernel) -> None:
            first = kernel.place[0] * block
            is_even = isinstance(count, int) and count % block == 0
            members = block if is_even else minimum(kernel.size(count) - first, block)
            halves = kernel.scratch(I16, 2 * block * held)
            wide = replace(halves, vectors=Vectors(2 * tile.lanes, self.machine.masks))
            for member in loop(0, members):
                points = Points(wide, member * (2 * held), 2 * self.pitch, 0)
                tiling.transform_integers(kernel, image, first + member, points)
            sums, spare = kernel.scratch(I32, block * summed), tiling.spare(kernel)
            for panel in loop(*kernel.run):
                for point in loop(0, tiling.points):
                    start = (panel * tiling.points + point) * panel_size
                    for number, rows in tile.cover(members):
                        share = minimum(number, sharers - 1) * (
                            self.steps * ceil_div(tile.columns, sharers)
                        )
                        own = Panel(
                            words_of(kernel[weights].memory), start, start + ahead + share, sharers
                        )
                        starts = [row * held + point * self.pitch for row in rows]
                        accs = accumulate(tile, words_of(halves), starts, [(self.steps, 1)], own)
                        for (row, v), total in zip(
                            itertools.product(rows, range(tile.width)), accs
                        ):
                            sums.store(row * summed + point * tile.columns + v * tile.lanes, total)
                channels = panel * tile.columns, minimum((panel + 1) * tile.columns, self.outputs)
                for member in loop(0, members):
                    points = Points(sums, member * summed, tile.columns, 0)
                    tiling.transform_output(
                        kernel, epilogue, channels, self.outputs, first + member, points, spare
                    )

        name = f"winograd_int8_{tiling.down.side}x{tiling.across.side}"
        return Plan(name, launch, [ceil_div(count, block)], body, 2 * op.work)
