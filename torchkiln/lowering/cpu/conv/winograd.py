"""Convolution by Winograd's method, with up to 5 times fewer multiplications for a 3×3 window.

The product over channels is one small matmul for each point of a transformed tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchkiln.common.dtypes import BF16, F32
from torchkiln.dialect import Conv
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.ranges import range_of
from torchkiln.ir.sizes import Size, ceil_div
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.conv import winograd_weights
from torchkiln.lowering.cpu.conv.direct import static_weight_shape
from torchkiln.lowering.cpu.conv.patches import has_contiguous_channels
from torchkiln.lowering.cpu.conv.winograd_outliers import Energies
from torchkiln.lowering.cpu.conv.winograd_schedule import (
    WinogradProblem,
    WinogradSchedule,
    winograd_schedules,
)
from torchkiln.lowering.cpu.conv.winograd_tiles import Input, Points
from torchkiln.lowering.cpu.gemm.register_tile import Panel, RegisterTile, accumulate, pitch_for
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.partition import groups_in, parts_of
from torchkiln.lowering.kernels.control import loop, when
from torchkiln.lowering.kernels.family import Family
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.prologues import Prologue


def match(op: Conv, launch: CpuLaunch) -> Winograd | None:
    plain = {*op.stride, *op.dilation} == {1} and len(op.window) <= 2
    if not (plain and op.accumulator_dtype is F32) or array_of(op.weight) is None:
        return None
    if launch.machine.has_amx and op.input.dtype is BF16:  # It saves less than AMX gains.
        return None
    *window, inputs, _ = static_weight_shape(op)
    applies = inputs >= launch.machine.lanes and max(window) > 1 and _pads_within_windows(op)
    return Winograd(op, launch) if applies else None


@dataclass
class Winograd(Family[WinogradSchedule]):
    NAME = "winograd"

    op: Conv
    launch: CpuLaunch

    def schedules(self) -> Iterator[WinogradSchedule]:
        return winograd_schedules(self.op, self.launch.machine)

    def cycles(self, schedule: WinogradSchedule) -> float:
        machine = self.launch.machine
        tile = RegisterTile(*schedule.tile, machine.lanes)
        return WinogradProblem(self.op, schedule.span, tile).cycles(machine)

    def emit(self, schedule: WinogradSchedule) -> Plan:
        emitter = _WinogradEmitter(self.op, self.launch, schedule)
        return emitter.fused() if schedule.fused else emitter.unfused()


def _pads_within_windows(op: Conv) -> bool:
    """Returns whether every window holds a pixel. One of padding alone has no probe to guard it."""
    sides = zip(op.padding, op.window, op.input.shape[1:-1], op.type.shape[1:-1])
    return all(
        range_of(before - taps).high < 0 and range_of(made - given - before).high <= 0
        for before, taps, given, made in sides
    )


class _WinogradEmitter(WinogradProblem):
    def __init__(self, op: Conv, launch: CpuLaunch, schedule: WinogradSchedule) -> None:
        super().__init__(op, schedule.span, RegisterTile(*schedule.tile, launch.machine.lanes))
        self.launch, self.schedule = launch, schedule

    def _input(self, launch: CpuLaunch) -> Input:
        op, down, across = self.op, self.tiling.down, self.tiling.across
        prologue = Prologue(launch, op.input) if self.schedule.fuses_prologue else None
        image = prologue or launch.input(op.input, has_contiguous_channels)
        return Input(image, self.inputs, Energies(op, launch, down, across))

    def _taps(self) -> Operand:
        return self.launch.input(self.tile.encoding.pack_windows(self.op, self.tile.columns))

    def _directly(self, pixels: Points, taps: Memory, panel: Index, target: Points) -> None:
        """Computes one panel of a tile's outputs directly, from its untransformed input."""
        tile, down, across = self.tile, self.tiling.down, self.tiling.across
        window = [(down.taps, across.span * pixels.pitch), (across.taps, pixels.pitch)]
        weights = Panel(taps, panel * (down.taps * across.taps * self.panel_size))
        for y in loop(0, down.side):
            points = [y * across.span + x for x in range(across.side)]
            first = pixels.offset + self._first_input(panel)
            rows = [first + point * pixels.pitch for point in points]
            accs = iter(accumulate(tile, pixels.memory, rows, [*window, (self.k_size, 1)], weights))
            for point, vector in itertools.product(points, range(tile.width)):
                place = target.offset + point * target.pitch + vector * tile.lanes
                target.memory.store(place, next(accs))

    def _weights(self, *, by_point: bool) -> Operand:
        packed = self.tile.encoding.pack_windows(self.op, self.tile.columns)
        return self.launch.input(winograd_weights.plan(packed, self.launch, self.tiling, by_point))

    def _first_input(self, panel: Index) -> Index:
        groups = self.op.groups
        return panel // (self.panels // groups) * self.k_size if groups > 1 else 0

    def _multiply(
        self,
        source: Memory,
        rows: Sequence[Index],
        weights: Memory,
        start: Index,
        number: Index,
        target: Memory,
        places: Sequence[Index],
    ) -> None:
        """Runs one register tile. `number` is its place among those that pass over the panel."""
        tile, sharers = self.tile, self.schedule.prefetching_tiles
        ahead = max(self.panel_size, self.launch.machine.prefetch_bytes // F32.bytes)
        own = minimum(number, sharers - 1) * (self.k_size * ceil_div(tile.columns, sharers))
        panel = Panel(weights, start, start + ahead + own, sharers)
        accs = iter(accumulate(tile, source, rows, [(self.k_size, 1)], panel))
        for place in places:
            for vector in range(tile.width):
                target.store(place + vector * tile.lanes, next(accs))

    def fused(self) -> Plan:
        """Builds one kernel in which a worker transforms, multiplies and stores its own tiles.

        To save scratch, each point's sums overwrite the point before it.
        """
        launch, tiling, tile = self.launch, self.tiling, self.tile
        source, weights, taps = self._input(launch), self._weights(by_point=True), self._taps()
        epilogue = Epilogue(launch, self.op, each_axis(self.op.type.rank))
        height, most_rows, pitch = tile.rows, self.schedule.block // tile.rows, self.fused_pitch
        held = pitch_for((tiling.points + 1) * pitch)
        launch.divide_places(ceil_div(self.count, height))

        def body(kernel: Kernel) -> None:
            block, spare = kernel.scratch(F32, most_rows * height * held), tiling.spare(kernel)
            flags, last = kernel.scratch(F32, most_rows * height), kernel.size(self.count) - 1
            pixels = Points(kernel.scratch(F32, tiling.points * pitch), 0, pitch, 0)
            for first, end in parts_of(kernel.run, most_rows):
                members, base = (end - first) * height, first * height
                for member in loop(0, members):
                    points = Points(block, member * held + pitch, pitch, held)
                    number = minimum(base + member, last)
                    is_unsafe = tiling.transform_input(kernel, source, number, points, spare)
                    flags.store_element(member, is_unsafe.to(F32))
                for point in loop(0, tiling.points):
                    for panel in loop(0, self.panels):
                        for row in loop(0, end - first):
                            places = [
                                (row * height + i) * held + point * pitch for i in range(height)
                            ]
                            self._multiply(
                                block,
                                [place + pitch + self._first_input(panel) for place in places],
                                kernel[weights].memory,
                                (point * self.panels + panel) * self.panel_size,
                                row,
                                block,
                                [place + panel * tile.columns for place in places],
                            )
                for member in loop(0, minimum(members, last + 1 - base)):
                    sums, channels = Points(block, member * held, pitch, held), (0, self.outputs)
                    is_direct = kernel.vectors.now(flags.element(member) > 0)
                    with when(kernel.vectors.number(is_direct)):
                        tiling.copy_input(kernel, source, base + member, pixels)
                        for panel in loop(0, self.panels):
                            own = replace(sums, offset=sums.offset + panel * tile.columns)
                            self._directly(pixels, kernel[taps].memory, panel, own)
                    tiling.transform_output(
                        kernel,
                        epilogue,
                        channels,
                        self.outputs,
                        base + member,
                        sums,
                        spare,
                        is_direct,
                    )

        return self._plan([], body)

    def _transformed_input(self, pitch: int, held: int) -> Plan:
        """Builds the kernel that transforms the input.

        After a tile's points comes a flag, which is set if they are its untransformed pixels.
        """
        launch, tiling = self.launch.another(), self.tiling
        source, target = self._input(launch), launch.temporary(TensorType((self.count, held), F32))

        def body(kernel: Kernel) -> None:
            (number,), spare = kernel.place, tiling.spare(kernel)
            points = Points(kernel[target].memory, number * held, pitch, held)
            is_unsafe = tiling.transform_input(kernel, source, number, points, spare)
            points.memory.store_element(points.offset + tiling.points * pitch, is_unsafe.to(F32))
            with when(kernel.vectors.number(is_unsafe)):
                tiling.copy_input(kernel, source, number, points)

        return Plan("winograd_input", launch, [self.count], body)

    def unfused(self) -> Plan:
        """Builds two kernels: one transforms the input, and in the other the workers divide the
        weights.
        """
        launch, tiling, tile = self.launch, self.tiling, self.tile
        pitch = pitch_for(self.inputs)
        held, summed = pitch_for(tiling.points * pitch + 1), self.sums_size
        image = launch.input(self._transformed_input(pitch, held))
        weights, taps = self._weights(by_point=False), self._taps()
        epilogue = Epilogue(launch, self.op, each_axis(self.op.type.rank))
        block, tiles = self.schedule.block, tile.count(self.schedule.block)
        launch.divide_places(self.panels, tiles)

        def body(kernel: Kernel) -> None:
            first = kernel.place[0] * block
            is_even = isinstance(self.count, int) and self.count % block == 0
            members = block if is_even else minimum(kernel.size(self.count) - first, block)
            sums, spare = kernel.scratch(F32, block * summed), tiling.spare(kernel)
            for panel, own in groups_in(kernel.run, tiles):
                for point in loop(0, tiling.points):
                    start = point * pitch + self._first_input(panel)
                    for number, rows in tile.cover(members, own):
                        self._multiply(
                            kernel[image].memory,
                            [(first + row) * held + start for row in rows],
                            kernel[weights].memory,
                            (panel * tiling.points + point) * self.panel_size,
                            number,
                            sums,
                            [row * summed + point * tile.columns for row in rows],
                        )
                channels = panel * tile.columns, minimum((panel + 1) * tile.columns, self.outputs)
                start, end = (tile.first_row(members, x) for x in own)
                for member in loop(start, end):
                    points = Points(sums, member * summed, tile.columns, 0)
                    pixels = Points(kernel[image].memory, (first + member) * held, pitch, 0)
                    flag = pixels.memory.element(pixels.offset + tiling.points * pitch)
                    with when(kernel.vectors.number(is_direct := kernel.vectors.now(flag > 0))):
                        self._directly(pixels, kernel[taps].memory, panel, points)
                    tiling.transform_output(
                        kernel,
                        epilogue,
                        channels,
                        self.outputs,
                        first + member,
                        points,
                        spare,
                        is_direct,
                    )

        return self._plan([ceil_div(self.count, block)], body)

    def _plan(self, grid: Sequence[Size], body: Callable[[Kernel], None]) -> Plan:
        name = f"winograd_{self.tiling.down.side}x{self.tiling.across.side}"
        return Plan(name, self.launch, grid, body, 2 * self.op.work)
