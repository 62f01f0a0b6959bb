"""The main loop of a block tile. While it multiplies one step, the next ones are being loaded."""

from collections.abc import Callable

from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.finishing import Parked
from torchkiln.lowering.cuda.loading import Loader
from torchkiln.lowering.cuda.panels import Panel
from torchkiln.lowering.cuda.totals import WarpTotals
from torchkiln.lowering.gpu.multiplier import Multiplier, Tile
from torchkiln.lowering.gpu.sources import ROW_BYTES, below
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS
from torchkiln.lowering.gpu.widths import at_width
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.kernel import Kernel


def compute_tile(
    kernel: Kernel,
    tile: Tile,
    multiplier: Multiplier,
    multiply: Callable[[WarpTotals, Panel, Panel], WarpTotals],
) -> None:
    tiling, first_step, steps = tile.tiling, tile.first_step, tile.steps
    loaders = (
        Loader(*tile.left, tiling.rows, tiling.threads, multiplier.left),
        Loader(*tile.right, tiling.columns, tiling.threads, multiplier.right),
    )
    buffer_rows, ahead = tiling.rows + tiling.columns, tiling.buffers - 1
    panel_bytes = tiling.buffers * buffer_rows * ROW_BYTES
    panels = Panel.allocate(kernel, max(panel_bytes, Parked.bytes(tiling.rows, tiling.columns)))
    zeros = WarpTotals.zeros(
        tiling.rows // tiling.warps_down,
        tiling.columns // tiling.warps_across,
        multiplier.total,
    )
    warp = thread_number() // WARP
    warp_row = warp // tiling.warps_across * zeros.rows
    warp_column = warp % tiling.warps_across * zeros.columns

    def pair(step: Index) -> tuple[Panel, Panel]:
        left = panels.below(step % tiling.buffers * buffer_rows)
        return left, left.below(tiling.rows)

    def start_loading(step: Index) -> list[Callable[[], None]]:
        """Past the last step too, so that the main loop has no branch."""
        wanted = below(step, steps)
        finishers = [
            loader.start(panel, (first_step + step) * loader.depth, wanted)
            for loader, panel in zip(loaders, pair(step))
        ]
        instructions.end_copy_group()
        return finishers

    def turn(step: Index, sums: list[Scalar]) -> list[Scalar]:
        instructions.wait_for_copies(ahead - 1)
        instructions.barrier()
        finishers, (left, right) = start_loading(step + ahead), pair(step)
        totals = multiply(zeros.holding(sums), left.below(warp_row), right.below(warp_column))
        for finish in finishers:
            finish()
        return totals.values

    for step in loop(0, ahead):
        for finish in start_loading(step):
            finish()
    totals = zeros.holding(fold(SCALARS, (0, steps, 1), zeros.values, turn))
    parked = Parked(panels.start, tiling.rows, tiling.columns, multiplier.total)
    parked.save(totals, warp_row, warp_column)

    def store(kernel: Kernel) -> None:
        for found in parked.each_vector(
            kernel, tiling.threads, tile.rows, tile.columns, tile.parts
        ):
            tile.store(kernel, *found)

    at_width(kernel, tile.width, store)
