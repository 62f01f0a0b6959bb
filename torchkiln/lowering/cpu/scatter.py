"""Scatter in place. Workgroups split the columns, so that updates to one row keep their order."""

from torchkiln.dialect import Scatter
from torchkiln.ir.index import minimum, to_index
from torchkiln.ir.sizes import ceil_div
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.kernels.control import loop, when
from torchkiln.lowering.kernels.launch import Kernel, Launch
from torchkiln.lowering.kernels.vectors import integer

_BLOCK_COLUMNS = 256


def lower(op: Scatter, launch: Launch) -> list[Tensor]:
    if 0 in op.updates.shape:
        return [op.destination]
    target = launch.updating(op.destination, op.result)
    rows, updates = launch.input(op.rows), launch.input(op.updates)
    height, width = op.destination.shape

    def body(kernel: Kernel) -> None:
        vectors, columns = kernel.vectors, kernel.size(width)
        start = kernel.place[0] * _BLOCK_COLUMNS
        for update in loop(0, kernel.size(op.rows.shape[0])):
            row = kernel[rows].memory.element(kernel[rows].at.offset([update]))
            with when(vectors.number((row >= 0) & (row < integer(kernel.size(height))))):
                for column in loop(start, minimum(start + _BLOCK_COLUMNS, columns), vectors.lanes):
                    at, mask = (
                        [to_index(vectors.number(row)), column],
                        vectors.tail_mask(column, columns),
                    )
                    new = kernel[updates].load([update, column], mask)
                    kernel[target].store(at, op.merge(kernel[target].load(at, mask), new), mask)

    launch.run("scatter", [ceil_div(width, _BLOCK_COLUMNS)], body)
    return []
