"""3×3 convolution by Winograd's F(4×4, 3×3) or F(2×2, 3×3): 4 or 2.25 times fewer multiplications.

The product over channels is one small matmul for each point of a transformed tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Conv
from torchkiln.dialect.scalar import select
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import Index, maximum, minimum, unravel
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.cpu import winograd_weights
from torchkiln.lowering.cpu.convolution import static_weight_shape
from torchkiln.lowering.cpu.costs import convolution_cycles
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.panels import spread
from torchkiln.lowering.cpu.patches import has_contiguous_channels, inside
from torchkiln.lowering.cpu.tiles import Panel, Parked, Tile, accumulate
from torchkiln.lowering.cpu.winograd_forms import Form
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.formulas import Epilogue, each_axis
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory

_CYCLES_PER_TRANSFORMED_VECTOR = 3
_TRIPS = 3  # A temporary is fetched to be written, written back, and read.
_LEAST_BLOCKS = 5  # To keep the workers busy without splitting panels.
# Rows of register tiles in a block, for weights that stay in cache and for those that do not.
_MOST_TILES, _MOST_STREAMING_TILES = 2, 9


def plan(form: Form, op: Conv, launch: CpuLaunch) -> Plan | None:
    plain = (op.window, op.stride, op.dilation, op.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not plain or {op.input.dtype, op.weight.dtype} != {F32} or array_of(op.weight) is None:
        return None
    if static_weight_shape(op)[-2] < launch.machine.lanes:
        return None
    return _Winograd(op, launch, form).plan()


class _Winograd:
    def __init__(self, op: Conv, launch: CpuLaunch, form: Form) -> None:
        self.op, self.launch, self.form = op, launch, form
        *_, self.inputs, self.outputs = static_weight_shape(op)
        machine = launch.machine
        self.tile = Tile.choose(machine, self.outputs)
        self.panels = -(-self.outputs // self.tile.columns)
        self.grid = [op.type.shape[0], *(ceil_div(size, form.side) for size in op.type.shape[1:-1])]
        self.count = product(self.grid)
        self.pitch = self.inputs + -self.inputs % machine.lanes
        # Large weights cannot stay in cache, so more tiles must share each pass over them.
        weight_bytes = 4 * form.points * self.inputs * self.panels * self.tile.columns
        self.streams = weight_bytes > machine.l2_bytes * 5 // 8
        count = launch.estimate(self.count)
        input_bytes, sum_bytes = (4 * form.points * n for n in (self.pitch, self.tile.columns))
        most = (_MOST_STREAMING_TILES if self.streams else _MOST_TILES) * self.tile.rows
        room = machine.l2_bytes * 3 // 4
        alone, shared = (min(room // held, most) for held in (input_bytes + sum_bytes, sum_bytes))

        def shares_input() -> bool:
            """A kernel of its own for the input transform lets workgroups split the panels, and
            take more tiles, but sends the transformed input through memory."""
            if alone < self.tile.rows * (1 + self.streams):  # The input would crowd the cache.
                return True
            leaves_workers_idle = count < _LEAST_BLOCKS * alone
            saves_traffic = weight_bytes / shared + _TRIPS * input_bytes < weight_bytes / alone
            return self.streams and self.panels > 1 and (leaves_workers_idle or saves_traffic)

        self.shares_input = shares_input()
        limit = shared if self.shares_input else alone
        blocks = -(-count // limit)
        blocks = max(blocks, min(-(-4 // self.panels), count // (2 * self.tile.rows)))
        self.block = -(-count // blocks) if isinstance(self.count, int) else limit
        self.blocks = ceil_div(self.count, self.block)
        # One line of slack keeps the points of a tile out of each other's cache sets.
        self.point_stride = self.block * self.pitch + machine.lanes
        self.block_size = form.points * self.point_stride

    def _cycles(self) -> float:
        machine, count, points = (
            self.launch.machine,
            self.launch.estimate(self.count),
            self.form.points,
        )
        vectors = -(-self.inputs // machine.lanes) + -(-self.outputs // machine.lanes)
        transforms = count * points * vectors * _CYCLES_PER_TRANSFORMED_VECTOR
        return convolution_cycles(machine, count, points * self.inputs, self.outputs) + transforms

    def _place(self, kernel: Kernel, number: Index) -> list[Index]:
        batch, y, x = unravel(number, [kernel.size(size) for size in self.grid])
        return [batch, y * self.form.side, x * self.form.side]

    def _members(self, kernel: Kernel, block: Index) -> Index:
        even = isinstance(self.count, int) and self.count % self.block == 0
        return (
            self.block
            if even
            else minimum(kernel.size(self.count) - block * self.block, self.block)
        )

    def _transform_input(
        self, kernel: Kernel, image: Operand, number: Index, target: Memory, offset: Index
    ) -> None:
        vectors, source, space = kernel.vectors, kernel[image], self.op.input.shape[1:-1]
        batch, *corner = self._place(kernel, number)
        base, offsets, present = source.at.offset([batch]), [], []
        for axis, (start, before, size) in enumerate(zip(corner, self.op.padding, space), 1):
            places = [start + (i - before) for i in range(self.form.span)]
            offsets.append(
                [
                    source.at.along(axis, minimum(maximum(at, 0), kernel.size(size - 1)))
                    for at in places
                ]
            )
            present.append([inside(kernel, [at], [size]) for at in places])
        for channel in loop(0, self.inputs, vectors.lanes):
            mask = vectors.tail_mask(channel, self.inputs)
            columns = []
            for x, x_inside in zip(offsets[1], present[1]):
                column = [
                    select(y_inside, source.memory.load(base + y + x + channel, mask), 0)
                    for y, y_inside in zip(offsets[0], present[0])
                ]
                columns.append(
                    vectors.evaluate(
                        [select(x_inside, value, 0) for value in self.form.input(*column)]
                    )
                )
            for y, row in enumerate(zip(*columns)):
                for x, value in enumerate(vectors.evaluate(self.form.input(*row))):
                    target.store(
                        offset + channel + (y * self.form.span + x) * self.point_stride, value
                    )

    def _transform_output(
        self,
        kernel: Kernel,
        epilogue: Epilogue,
        number: Index,
        panel: Index,
        parked: Parked,
        stride: int,
        spare: Memory,
    ) -> None:
        vectors, side, span = kernel.vectors, self.form.side, self.form.span
        batch, top, left = self._place(kernel, number)
        height, width = (kernel.size(size) for size in self.op.type.shape[1:-1])
        first = panel * self.tile.columns
        for channel in loop(first, minimum(first + self.tile.columns, self.outputs), vectors.lanes):
            start, mask = (
                parked.offset + (channel - first),
                vectors.tail_mask(channel, self.outputs),
            )
            for x in range(span):
                column = [parked.memory.load(start + (y * span + x) * stride) for y in range(span)]
                for line, value in enumerate(vectors.evaluate(self.form.output(*column))):
                    spare.store((line * span + x) * vectors.lanes, value)
            for y in loop(0, minimum(height - top, side)):
                row = [spare.load((y * span + x) * vectors.lanes) for x in range(span)]
                for x, value in enumerate(vectors.evaluate(self.form.output(*row))):
                    whole = x == 0 or (isinstance(width, int) and width % side == 0)
                    for _ in if_below(left + x, width, is_certain=whole):
                        epilogue.store(kernel, [batch, top + y, left + x, channel], [value], mask)

    def _prefetch(
        self, kernel: Kernel, streams: Sequence[Operand], number: Index, lines: int, point: Index
    ) -> None:
        """This point's share of the pixels under the block of tiles that starts at `number`."""
        batch, top, left = self._place(kernel, number)
        shares = self.form.points // lines
        for stream in streams:
            pixel = stream.layout.stride(2)
            if isinstance(pixel, int):
                step = CACHE_LINE // stream.dtype.bytes
                length = -(-self.block * self.form.side * pixel // (shares * step)) * step
                start = (
                    kernel[stream].at.offset([batch, top + point // shares, left])
                    + point % shares * length
                )
                for offset in range(0, length, step):
                    kernel[stream].memory.prefetch(start + offset)

    def _shared_input(self) -> Plan:
        launch = self.launch.another()
        image = launch.input(self.op.input, has_contiguous_channels)
        target = launch.temporary(TensorType((self.blocks, self.block_size), F32))
        share = max(1, self.launch.estimate(self.count) // launch.machine.workgroups)

        def body(kernel: Kernel) -> None:
            first = kernel.place[0] * share
            for number in loop(first, minimum(first + share, kernel.size(self.count))):
                offset = number // self.block * self.block_size + number % self.block * self.pitch
                self._transform_input(kernel, image, number, kernel[target].memory, offset)

        return Plan("winograd_input", launch, [ceil_div(self.count, share)], body)

    def plan(self) -> Plan:
        op, launch, form, tile = self.op, self.launch, self.form, self.tile
        image = (
            launch.input(self._shared_input())
            if self.shares_input
            else launch.input(op.input, has_contiguous_channels)
        )
        weights = launch.input(winograd_weights.plan(op, launch, form, tile))
        epilogue = Epilogue(launch, op, each_axis(4))
        flops_each = 2 * form.points * self.block * self.inputs * tile.columns
        block_panels = (
            spread(launch.machine, self.panels, launch.estimate(self.blocks), flops_each)
            if self.shares_input
            else self.panels
        )
        stride, point_weights = self.block * tile.columns + tile.lanes, self.inputs * tile.columns
        sharers = tile.count(min(self.block, launch.estimate(self.count)))

        def body(kernel: Kernel) -> None:
            block, panel_block = kernel.place
            members, first = self._members(kernel, block), block * self.block
            sums, spare = (
                kernel.scratch(F32, form.points * stride),
                kernel.scratch(F32, form.points * tile.lanes),
            )
            if self.shares_input:
                source, base = kernel[image].memory, block * self.block_size
            else:
                source, base = kernel.scratch(F32, self.block_size), 0
                for member in loop(0, members):
                    self._transform_input(
                        kernel, image, first + member, source, member * self.pitch
                    )
            for panel in loop(
                panel_block * block_panels, minimum((panel_block + 1) * block_panels, self.panels)
            ):
                for point in loop(0, form.points):
                    if not self.shares_input:
                        self._prefetch(kernel, [image], first + self.block, form.span, point)
                    self._prefetch(
                        kernel,
                        epilogue.streams() if self.panels == 1 else [],
                        first,
                        form.side,
                        point,
                    )
                    start = (panel * form.points + point) * point_weights
                    for number, rows in tile.cover(members):
                        ahead = (
                            start
                            + point_weights
                            + minimum(number, sharers - 1)
                            * (self.inputs * -(-tile.columns // sharers))
                        )
                        packed = Panel(
                            kernel[weights].memory, start, ahead if self.streams else None, sharers
                        )
                        starts = [
                            base + point * self.point_stride + row * self.pitch for row in rows
                        ]
                        Parked(tile, sums, point * stride).save(
                            rows, accumulate(tile, source, starts, [(self.inputs, 1)], packed)
                        )
                for member in loop(0, members):
                    parked = Parked(tile, sums, member * tile.columns)
                    self._transform_output(
                        kernel, epilogue, first + member, panel, parked, stride, spare
                    )

        flops = 2 * op.type.count * 9 * self.inputs
        grid = [self.blocks, ceil_div(self.panels, block_panels)]
        return Plan(f"winograd_{form.side}x{form.side}", launch, grid, body, flops, self._cycles())
