"""Scatter in place. A thread takes a column, so that updates to one row keep their order.

Where the rows are distinct, it takes one element.
"""

from torchkiln.dialect import Scatter
from torchkiln.ir.index import unravel
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.threads import THREADS, thread_number
from torchkiln.lowering.kernels.control import if_below, if_within, loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan


def plan(op: Scatter, launch: GpuLaunch) -> Plan:
    target = launch.updating(op.destination, op.result).grouped([[0], [1], []])
    rows, updates = (
        launch.input(op.rows).grouped([[0], []]),
        launch.input(op.updates).grouped([[0], [1], []]),
    )
    height, width = op.destination.shape

    count = op.rows.shape[0]
    threads = count * width if op.distinct else width

    def body(kernel: Kernel) -> None:
        number = kernel.place[0] * THREADS + thread_number()
        for _ in if_below(number, kernel.size(threads)):
            own, column = unravel(number, [kernel.size(count), kernel.size(width)])
            for update in [own] if op.distinct else loop(0, kernel.size(count)):
                named = kernel[rows].load([update, 0])
                for row in if_within(kernel.vectors, named, kernel.size(height)):
                    at, new = [row, column, 0], kernel[updates].load([update, column, 0])
                    kernel[target].store(at, op.merge(kernel[target].load(at), new))

    return Plan("scatter", launch, [ceil_div(threads, THREADS)], body)
