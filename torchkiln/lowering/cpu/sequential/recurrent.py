"""All steps of a recurrent layer in one dispatch.

Each worker takes the same hidden units at every step, so their weights stay in its cache. A panel
holds those of every gate, and its sums go straight into the gates' formulas.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchkiln.dialect import Recurrent
from torchkiln.dialect.scalar import Scalar, number, select
from torchkiln.ir.index import Index, if_else, is_equal, maximum
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.gemm.panels import pack
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.sequential.lockstep import Lockstep
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import integer

_PANEL_VECTORS = 4  # At most. So many sums keep one row's multiplications from waiting.
_LEAST_SHARE = 1 << 15  # Products in a step. Fewer take less time than meeting does.


@dataclass(frozen=True)
class RecurrentSchedule:
    rows: int  # Of the batch, that are multiplied at once.
    gate_vectors: int  # Of each gate, in a panel.
    most_workers: int


@dataclass
class RecurrentKernel(Family[RecurrentSchedule]):
    NAME = "recurrent"

    op: Recurrent
    launch: CpuLaunch

    def schedules(self) -> Iterator[RecurrentSchedule]:
        op, machine = self.op, self.launch.machine
        batch, width = op.type.shape[1], estimated(op.cell.shape[1])
        products = estimated(batch) * op.gates * width * width
        for each in range(min(_PANEL_VECTORS // op.gates, ceil_div(width, machine.lanes)), 0, -1):
            across, panels = op.gates * each, ceil_div(width, each * machine.lanes)
            rows = (machine.registers - across - 1) * 4 // op.type.dtype.widened.bytes // across
            rows = min(rows, max(batch, 1)) if isinstance(batch, int) else rows
            for workers in (max(min(panels, products // _LEAST_SHARE), 1), panels, 1):
                yield RecurrentSchedule(rows, each, workers)

    def emit(self, schedule: RecurrentSchedule) -> Plan:
        op, launch, most_rows, each = self.op, self.launch, schedule.rows, schedule.gate_vectors
        (length, batch, _), width = op.type.shape, estimated(op.cell.shape[1])
        lanes, dtype = launch.machine.lanes, op.type.dtype.widened
        across, panels = op.gates * each, ceil_div(width, each * lanes)
        weights = launch.input(pack(op.weight, across * lanes, op.gates))
        inputs, bias, first_hidden, first_cell = map(
            launch.input, (op.inputs, op.bias, op.hidden, op.cell)
        )
        outputs, cells = (launch.temporary(x.type, x) for x in op.results)
        lockstep = Lockstep(launch, schedule.most_workers)
        pitch = panels * each * lanes
        launch.aligned = False

        def finish(kernel: Kernel, step: Index, row: Index, column: Index, *state: Scalar) -> None:
            hidden, *sums = state
            mask, at = kernel.vectors.mask(width - column), [row, column]
            places = [column + gate * width for gate in range(op.gates)]
            given = [
                kernel[inputs].load([time(kernel, step), row, x], mask).widened() for x in places
            ]
            own = [total + kernel[bias].load([x], mask).widened() for total, x in zip(sums, places)]
            old = (kernel[x].load(at, mask).widened() for x in (first_cell, cells))
            cell = select(integer(step).equals(0), *old)
            hidden, cell = kernel.vectors.evaluate(op.advance(given, own, hidden, cell))
            kernel[outputs].store([time(kernel, step), *at], hidden, mask)
            kernel[cells].store(at, cell, mask)

        def time(kernel: Kernel, step: Index) -> Index:
            return kernel.size(length) - 1 - step if op.backwards else step

        def stage(kernel: Kernel, staged: Memory, step: Index, first: Index, rows: int) -> None:
            before = time(kernel, maximum(step - 1, 0))
            for row in loop(0, rows):
                for column in loop(0, width, lanes):
                    at, mask = [first + row, column], kernel.vectors.tail_mask(column, width)
                    old = (
                        kernel[first_hidden].load(at, mask),
                        kernel[outputs].load([before, *at], mask),
                    )
                    value = select(integer(step).equals(0), *(x.widened() for x in old))
                    staged.store(row * pitch + column, value)

        def multiply(kernel: Kernel, staged: Memory, panel: Index, rows: int) -> list[Scalar]:
            def add(k: Index, sums: list[Scalar]) -> list[Scalar]:
                right = [
                    kernel[weights].load([panel, k, i * lanes]).widened() for i in range(across)
                ]
                left = (staged.element(k + row * pitch) for row in range(rows))
                pairs = ((x, y) for x in left for y in right)
                return [kernel.vectors.fma(*pair, total) for pair, total in zip(pairs, sums)]

            return fold(kernel.vectors, (0, width, 1), [number(0, dtype)] * (rows * across), add)

        def body(kernel: Kernel) -> None:
            staged = kernel.scratch(dtype, most_rows * pitch)
            parked = kernel.scratch(dtype, most_rows * across * lanes)
            whole = kernel.size(batch) // most_rows * most_rows
            work = kernel.size(batch * op.gates * width * width)
            for step, share, shares in lockstep.shares(kernel, kernel.size(length), work):
                low, high = (panels * x // shares for x in (share, share + 1))
                for start, stop, rows in ((0, whole, most_rows), (whole, kernel.size(batch), 1)):
                    for first in loop(start, stop, rows):
                        stage(kernel, staged, step, first, rows)
                        for turn in loop(low, high):
                            # Back and forth, to reuse the last weights while they are cached.
                            panel = if_else(is_equal(step % 2, 0), turn, low + high - 1 - turn)
                            for i, total in enumerate(multiply(kernel, staged, panel, rows)):
                                parked.store(i * lanes, total)
                            for row in loop(0, rows):
                                for part in loop(0, each):
                                    column = (panel * each + part) * lanes
                                    at = [
                                        row * across + gate * each + part
                                        for gate in range(op.gates)
                                    ]
                                    sums = [parked.load(x * lanes) for x in at]
                                    hidden = staged.load(row * pitch + column)
                                    finish(kernel, step, first + row, column, hidden, *sums)

        return Plan(op.kind, launch, [1], body, 2 * op.work)
