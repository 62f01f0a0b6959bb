"""Convolution by Winograd's method, with up to 5 times fewer multiplications for a 3×3 window.

The product over channels is one small matmul for each point of a transformed tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchkiln.common.cpus import MOST_SCRATCH
from torchkiln.common.dtypes import F32, I8
from torchkiln.dialect import Conv
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.ranges import range_of
from torchkiln.ir.sizes import Size, ceil_div, product
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu.conv import winograd_weights
from torchkiln.lowering.cpu.conv.costs import convolution_cycles
from torchkiln.lowering.cpu.conv.direct import static_weight_shape
from torchkiln.lowering.cpu.conv.patches import has_contiguous_channels
from torchkiln.lowering.cpu.conv.winograd_forms import Form
from torchkiln.lowering.cpu.conv.winograd_outliers import Energies
from torchkiln.lowering.cpu.conv.winograd_tiles import Input, Points, Tiling
from torchkiln.lowering.cpu.elementwise.prologues import prologue_for
from torchkiln.lowering.cpu.gemm.register_tile import Panel, Tile, accumulate, pitch_for
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.partition import groups_in, parts_of
from torchkiln.lowering.kernels.control import loop, when
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory

_CYCLES_PER_TRANSFORMED_VECTOR = 3
_LEAST_PIECES = 12  # With fewer, workers divide the weights and not the tiles.
_WIDE, _LEAST_WIDE_PANELS = 64, 8  # With fewer, panels are halved so that workers can divide them.
_ROWS_OF_TILES = 3  # That pass over a weight, so that the last-level cache keeps up.
_MOST_SHARING_ROWS = 9
_MOST_WEIGHT_BYTES = 6 << 20  # That are taken to stay in the last-level cache.
_LEAST_AHEAD = 1024  # Elements of the weights, to prefetch by.


def plan(span: int, op: Conv, launch: CpuLaunch) -> Plan | None:
    plain = {*op.stride, *op.dilation} == {1} and len(op.window) <= 2
    in_f32 = op.input.dtype is F32 and op.weight.dtype in (F32, I8)
    if not (plain and in_f32) or array_of(op.weight) is None:
        return None
    *window, inputs, outputs = static_weight_shape(op)
    if inputs < launch.machine.lanes or not 1 < max(window) < span:
        return None
    if not _pads_within_windows(op):
        return None
    tile = Tile.choose(launch.machine, outputs // op.groups)
    if op.groups > 1 and outputs // op.groups % tile.columns:
        return None
    down, across = (Form.fitting(span, taps) for taps in (1, *window)[-2:])
    return _Winograd(op, launch, Tiling(op, down, across), tile).plan()


def _pads_within_windows(op: Conv) -> bool:
    """Whether every window holds a pixel. One of padding alone has no probe to guard it."""
    sides = zip(op.padding, op.window, op.input.shape[1:-1], op.type.shape[1:-1])
    return all(
        range_of(before - taps).high < 0 and range_of(made - given - before).high <= 0
        for before, taps, given, made in sides
    )


class _Winograd:
    def __init__(self, op: Conv, launch: CpuLaunch, tiling: Tiling, tile: Tile) -> None:
        self.op, self.launch, self.tiling = op, launch, tiling
        *_, self.depth, self.outputs = static_weight_shape(op)
        self.tile, self.inputs = tile, self.depth * op.groups
        self.panels = -(-self.outputs // self.tile.columns)
        self.count = product(tiling.grid)
        self.panel_size = self.depth * self.tile.columns  # At one point.

    def plan(self) -> Plan:
        tiling, rows = self.tiling, self.tile.rows
        pitch = pitch_for(max(self.inputs, self.panels * self.tile.columns))
        room = min(2 * self.launch.machine.l2_bytes, MOST_SCRATCH * 7 // 8)
        fitting = room // (F32.bytes * (tiling.points + 1) * pitch * rows)
        weight_bytes = F32.bytes * tiling.points * self.panels * self.panel_size
        has_tiles = self.launch.estimate(self.count) >= _LEAST_PIECES * rows
        is_small = weight_bytes <= self.launch.machine.l2_bytes // 2
        if (has_tiles or is_small) and fitting >= 2 and weight_bytes <= _MOST_WEIGHT_BYTES:
            return self._by_tiles(pitch, min(fitting, _ROWS_OF_TILES))
        if self.panels < _LEAST_WIDE_PANELS and self.tile.columns == _WIDE:
            narrow = Tile.choose(self.launch.machine, _WIDE // 2)
            return _Winograd(self.op, self.launch, tiling, narrow)._by_panels()
        return self._by_panels()

    def _input(self, launch: CpuLaunch) -> Input:
        op, down, across = self.op, self.tiling.down, self.tiling.across
        prologue = prologue_for(
            op, op.input, launch, self.tiling.points / (down.side * across.side)
        )
        image = prologue or launch.input(op.input, has_contiguous_channels)
        return Input(image, self.inputs, Energies(op, launch, down, across))

    def _taps(self) -> Operand:
        return self.launch.input(self.tile.encoding.pack_windows(self.op, self.tile.columns))

    def _directly(self, pixels: Points, taps: Memory, panel: Index, target: Points) -> None:
        """One panel of a tile's outputs, from its untransformed input."""
        tile, down, across = self.tile, self.tiling.down, self.tiling.across
        window = [(down.taps, across.span * pixels.pitch), (across.taps, pixels.pitch)]
        weights = Panel(taps, panel * (down.taps * across.taps * self.panel_size))
        for y in loop(0, down.side):
            points = [y * across.span + x for x in range(across.side)]
            first = pixels.offset + self._first_input(panel)
            rows = [first + point * pixels.pitch for point in points]
            totals = iter(
                accumulate(tile, pixels.memory, rows, [*window, (self.depth, 1)], weights)
            )
            for point, vector in itertools.product(points, range(tile.width)):
                place = target.offset + point * target.pitch + vector * tile.lanes
                target.memory.store(place, next(totals))

    def _weights(self, *, by_point: bool) -> Operand:
        planned = winograd_weights.plan(self.op, self.launch, self.tiling, self.tile, by_point)
        return self.launch.input(planned)

    def _first_input(self, panel: Index) -> Index:
        groups = self.op.groups
        return panel // (self.panels // groups) * self.depth if groups > 1 else 0

    def _multiply(
        self,
        source: Memory,
        rows: Sequence[Index],
        weights: Memory,
        start: Index,
        share: tuple[Index, int],
        target: Memory,
        places: Sequence[Index],
    ) -> None:
        """One tile. `share` is its number among those that pass over the panel, and their count."""
        tile, (number, sharers) = self.tile, share
        own = minimum(number, sharers - 1) * (self.depth * -(-tile.columns // sharers))
        panel = Panel(weights, start, start + max(self.panel_size, _LEAST_AHEAD) + own, sharers)
        totals = iter(accumulate(tile, source, rows, [(self.depth, 1)], panel))
        for place in places:
            for vector in range(tile.width):
                target.store(place + vector * tile.lanes, next(totals))

    def _by_tiles(self, pitch: int, most_rows: int) -> Plan:
        """A worker takes its tiles all the way. Each point's sums replace the point before it."""
        launch, tiling, tile = self.launch, self.tiling, self.tile
        source, weights, taps = self._input(launch), self._weights(by_point=True), self._taps()
        epilogue = Epilogue(launch, self.op, each_axis(self.op.type.rank))
        height, held = self._height(), pitch_for((tiling.points + 1) * pitch)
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
                                (row, 2),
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

    def _height(self) -> int:
        """Of a register tile. All have one height, so the last may repeat a row."""
        heights = (self.tile.rows, self.tile.rows - 1)
        count = self.count if isinstance(self.count, int) else self.tile.rows
        return min(heights, key=lambda height: -(-count // height) * (height + 0.25))

    def _transformed_input(self, pitch: int, held: int) -> Plan:
        """After a tile's points comes a flag, which is set if they are its pixels as they are."""
        launch, tiling = self.launch.another(), self.tiling
        source, target = self._input(launch), launch.temporary(TensorType((self.count, held), F32))
        launch.note(tiling.points)

        def body(kernel: Kernel) -> None:
            (number,), spare = kernel.place, tiling.spare(kernel)
            points = Points(kernel[target].memory, number * held, pitch, held)
            is_unsafe = tiling.transform_input(kernel, source, number, points, spare)
            points.memory.store_element(points.offset + tiling.points * pitch, is_unsafe.to(F32))
            with when(kernel.vectors.number(is_unsafe)):
                tiling.copy_input(kernel, source, number, points)

        return Plan("winograd_input", launch, [self.count], body)

    def _by_panels(self) -> Plan:
        """The input is transformed first, by a kernel of its own. Workers divide the weights."""
        launch, tiling, tile = self.launch, self.tiling, self.tile
        pitch = pitch_for(self.inputs)
        held, summed = pitch_for(tiling.points * pitch + 1), pitch_for(tiling.points * tile.columns)
        image = launch.input(self._transformed_input(pitch, held))
        weights, taps = self._weights(by_point=False), self._taps()
        epilogue = Epilogue(launch, self.op, each_axis(self.op.type.rank))
        count, room = launch.estimate(self.count), launch.machine.l2_bytes * 3 // 4
        most = min(room // (F32.bytes * summed), _MOST_SHARING_ROWS * tile.rows)
        block = -(-count // -(-count // most)) if isinstance(self.count, int) else most
        sharers = tile.count(min(block, count))
        tiles = tile.count(block)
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
                            (number, sharers),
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
        machine, tiling = self.launch.machine, self.tiling
        count, depth = self.launch.estimate(self.count), tiling.points * self.depth
        vectors = -(-self.inputs // machine.lanes) + -(-self.outputs // machine.lanes)
        transforms = count * tiling.points * vectors * _CYCLES_PER_TRANSFORMED_VECTOR
        cycles = convolution_cycles(machine, count, depth, self.outputs) + transforms
        name = f"winograd_{tiling.down.side}x{tiling.across.side}"
        return Plan(name, self.launch, grid, body, 2 * self.op.work, cycles)
