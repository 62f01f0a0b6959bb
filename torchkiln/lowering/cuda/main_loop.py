"""The main loop of a block tile. While it multiplies one step, the next ones are being loaded."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from torchkiln.common.gpus import WARP
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.accumulators import WarpAccumulators
from torchkiln.lowering.cuda.epilogue import SharedAccumulators
from torchkiln.lowering.cuda.loader import Loader
from torchkiln.lowering.cuda.panels import SwizzledPanel
from torchkiln.lowering.gpu.mma import BlockTile, Mma
from torchkiln.lowering.gpu.operands import CHUNKS, ROW_BYTES, below
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST
from torchkiln.lowering.gpu.widths import at_width
from torchkiln.lowering.kernels.control import fold, loop
from torchkiln.lowering.kernels.kernel import Kernel


class WarpMma(Mma):
    alignment = WIDEST  # Of its panels.

    def compute(self, kernel: Kernel, tile: BlockTile) -> None:
        _compute_tile(kernel, tile, self)

    @abstractmethod
    def multiply(
        self,
        accs: WarpAccumulators,
        left: SwizzledPanel,
        right: SwizzledPanel,
        chunks: int = CHUNKS,
    ) -> WarpAccumulators:
        """Adds `left @ rightᵀ`, over the first `chunks` of K."""

    @abstractmethod
    def weigh(
        self, accs: WarpAccumulators, weights: WarpAccumulators, values: Sequence[SwizzledPanel]
    ) -> WarpAccumulators:
        """Adds `weights @ values`. The panels lie side by side."""

    def at_step(self, tile: BlockTile, step: Index, warp_row: Index, warp_column: Index) -> Self:
        """Returns the MMA for one warp's part of one step, for one that reads more than panels."""
        return self

    def publish(self, groups_left: int = 0) -> None:
        """Waits until every warp can read what all but the last groups of copies have loaded."""
        instructions.wait_for_copies(groups_left)
        instructions.barrier()

    def start(
        self, accs: WarpAccumulators, left: SwizzledPanel, right: SwizzledPanel, lag: int
    ) -> WarpAccumulators:
        """Does what `multiply` does, but the last `lag` products may still be running until
        `settled`.
        """
        return self.multiply(accs, left, right)

    def settled(self, accs: WarpAccumulators) -> WarpAccumulators:
        return accs


def _compute_tile(kernel: Kernel, tile: BlockTile, mma: WarpMma) -> None:
    tiling, first_step, steps = tile.tiling, tile.first_step, tile.steps
    loaders = (
        Loader(*tile.left, tiling.rows, tiling.threads, mma.left),
        Loader(*tile.right, tiling.columns, tiling.threads, mma.right),
    )
    buffer_rows, ahead = tiling.rows + tiling.columns, mma.steps_ahead(tiling)
    panel_bytes = tiling.buffers * buffer_rows * ROW_BYTES
    bytes = max(panel_bytes, SharedAccumulators.bytes(tiling.rows, tiling.columns))
    panels = SwizzledPanel.allocate(kernel, bytes, mma.alignment)
    zeros = WarpAccumulators.zeros(
        tiling.rows // tiling.warps_down,
        tiling.columns // tiling.warps_across,
        mma.total,
    )
    warp = thread_number() // WARP
    warp_row = warp // tiling.warps_across * zeros.rows
    warp_column = warp % tiling.warps_across * zeros.columns

    def pair(step: Index) -> tuple[SwizzledPanel, SwizzledPanel]:
        left = panels.below(step % tiling.buffers * buffer_rows)
        return left, left.below(tiling.rows)

    def start_loading(step: Index) -> list[Callable[[], None]]:
        """Starts loading a step.

        It runs past the last step too, so that the main loop has no branch.
        """
        wanted = below(step, steps)
        finishers = [
            loader.start(panel, (first_step + step) * loader.k_size, wanted)
            for loader, panel in zip(loaders, pair(step))
        ]
        instructions.end_copy_group()
        return finishers

    def turn(step: Index, sums: list[Scalar]) -> list[Scalar]:
        mma.publish(ahead - 1)
        finishers, (left, right) = start_loading(step + ahead), pair(step)
        own = left.below(warp_row), right.below(warp_column)
        placed = mma.at_step(tile, first_step + step, warp_row, warp_column)
        accs = placed.start(zeros.holding(sums), *own, mma.lag(tiling))
        for finish in finishers:
            finish()
        return accs.values

    for step in loop(0, ahead):
        for finish in start_loading(step):
            finish()
    accs = mma.settled(zeros.holding(fold(SCALARS, (0, steps, 1), zeros.values, turn)))
    parked = SharedAccumulators(panels.start, tiling.rows, tiling.columns, mma.total)
    parked.save(accs, warp_row, warp_column)

    def store(kernel: Kernel) -> None:
        for found in parked.each_vector(
            kernel, tiling.threads, tile.rows, tile.columns, tile.parts
        ):
            tile.store(kernel, *found)

    at_width(kernel, tile.width, store)
