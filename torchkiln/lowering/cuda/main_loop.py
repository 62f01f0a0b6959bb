"""The main loop of a block tile. While it multiplies one step, the next ones are being loaded."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpTotals
from torchkiln.lowering.cuda.epilogue import Parked
from torchkiln.lowering.cuda.loader import Loader
from torchkiln.lowering.cuda.panels import Panel
from torchkiln.lowering.gpu.mma import Multiplier, Tile
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES, below
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST
from torchkiln.lowering.gpu.widths import at_width
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.kernel import Kernel


class WarpMultiplier(Multiplier):
    alignment = WIDEST  # Of its panels.

    def compute(self, kernel: Kernel, tile: Tile) -> None:
        _compute_tile(kernel, tile, self)

    @abstractmethod
    def multiply(
        self, totals: WarpTotals, left: Panel, right: Panel, chunks: int = CHUNKS
    ) -> WarpTotals:
        """Add `left @ rightᵀ`, over the first `chunks` of their depth."""

    @abstractmethod
    def weigh(self, totals: WarpTotals, weights: WarpTotals, values: Sequence[Panel]) -> WarpTotals:
        """Add `weights @ values`. The panels lie side by side."""

    def publish(self, groups_left: int = 0) -> None:
        """After this, every warp can multiply what all but the last groups of copies loaded."""
        instructions.wait_for_copies(groups_left)
        instructions.barrier()

    def start(self, totals: WarpTotals, left: Panel, right: Panel, lag: int) -> WarpTotals:
        """As `multiply`, but the last `lag` products may still be running, until `settled`."""
        return self.multiply(totals, left, right)

    def settled(self, totals: WarpTotals) -> WarpTotals:
        return totals


def _compute_tile(kernel: Kernel, tile: Tile, multiplier: WarpMultiplier) -> None:
    tiling, first_step, steps = tile.tiling, tile.first_step, tile.steps
    loaders = (
        Loader(*tile.left, tiling.rows, tiling.threads, multiplier.left),
        Loader(*tile.right, tiling.columns, tiling.threads, multiplier.right),
    )
    buffer_rows, ahead = tiling.rows + tiling.columns, multiplier.steps_ahead(tiling)
    panel_bytes = tiling.buffers * buffer_rows * ROW_BYTES
    bytes = max(panel_bytes, Parked.bytes(tiling.rows, tiling.columns))
    panels = Panel.allocate(kernel, bytes, multiplier.alignment)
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
        multiplier.publish(ahead - 1)
        finishers, (left, right) = start_loading(step + ahead), pair(step)
        own = left.below(warp_row), right.below(warp_column)
        totals = multiplier.start(zeros.holding(sums), *own, multiplier.lag(tiling))
        for finish in finishers:
            finish()
        return totals.values

    for step in loop(0, ahead):
        for finish in start_loading(step):
            finish()
    totals = multiplier.settled(zeros.holding(fold(SCALARS, (0, steps, 1), zeros.values, turn)))
    parked = Parked(panels.start, tiling.rows, tiling.columns, multiplier.total)
    parked.save(totals, warp_row, warp_column)

    def store(kernel: Kernel) -> None:
        for found in parked.each_vector(
            kernel, tiling.threads, tile.rows, tile.columns, tile.parts
        ):
            tile.store(kernel, *found)

    at_width(kernel, tile.width, store)
