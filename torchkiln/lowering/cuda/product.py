"""The block tile that matmul, convolution and the distances share.

A block takes a tile of the result through the depth, a panel of each operand at a step. While it
multiplies one step, the next ones are on their way into shared memory.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torchkiln.common.dtypes import BF16, F16, F32, I8, U8
from torchkiln.common.gpus import WARP, Tiling
from torchkiln.dialect import Fused
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, minimum, unravel
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size, ceil_div, larger, smaller
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cuda import instructions
from torchkiln.lowering.cuda.finishing import Sink, Stage
from torchkiln.lowering.cuda.launch import CudaLaunch, at_width, own_vectors
from torchkiln.lowering.cuda.loading import Loader, Source, below
from torchkiln.lowering.cuda.multiplying import Multiplier, PlainArithmetic, TensorCores, Totals
from torchkiln.lowering.cuda.panels import ROW_BYTES, Panel
from torchkiln.lowering.cuda.planning import Plan, Planner
from torchkiln.lowering.cuda.vectors import SCALARS, Width, lanes_for
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import fold, if_below, loop
from torchkiln.lowering.kernels.launch import Kernel

Sources = Callable[[Kernel, Index], tuple[Source, Source]]  # By batch.
Variant = Callable[[CudaLaunch], Tensor]

_ROW_TILES_TOGETHER = 8  # Blocks that run at once then share rows as well as columns in the cache.
_MANY_ROWS = 1 << 14
_WORTH_A_KERNEL = 1.2  # The gain for which dynamic rows get one more plan.


def multiplier_for(left: Tensor, right: Tensor) -> Multiplier:
    if 0 in (*left.shape, *right.shape):
        raise NoMatch("an operand is empty")
    if left.dtype in (F16, BF16) and right.dtype in (left.dtype, I8):
        return TensorCores(left.dtype, left.dtype)
    if left.dtype in (I8, U8) and right.dtype is I8:
        return TensorCores(left.dtype, I8)
    if left.dtype.widened is F32 and (right.dtype.widened is F32 or right.dtype is I8):
        return PlainArithmetic()
    raise NoMatch(f"there is no kernel for {left.dtype} by {right.dtype}")


def run_by_rows(launch: CudaLaunch, rows: Size, variants: Sequence[tuple[int, Variant]]) -> None:
    """Each variant runs for rows above the limit before it, up to its own. The last has none."""
    written, passed = None, 0
    for position, (limit, variant) in enumerate(variants, 1):
        own = launch.another()
        own.written_so_far, own.is_last_writer = written, position == len(variants)
        own.only_if = _is_positive(rows - passed) if passed else 1
        own.only_if *= 1 if own.is_last_writer else _is_positive(limit + 1 - rows)
        written, passed = variant(own), limit


def _is_positive(size: Size) -> Size:
    return smaller(larger(size, 0), 1)


@dataclass(frozen=True, kw_only=True)
class Product(ABC):
    """`batches` of `[rows, depth]` by `[parts × columns, depth]`."""

    op: Fused
    name: str
    multiplier: Multiplier
    batches: Size
    rows: Size
    columns: Size
    depth: Size
    parts: int = 1
    may_split: bool = True

    @abstractmethod
    def sources(self, launch: CudaLaunch) -> Sources: ...

    @abstractmethod
    def sink(self, launch: CudaLaunch) -> Sink:
        """For positions `[batch, row, column]`."""

    def if_needed(self, first_row: Index, column_end: Index) -> Iterator[None]:
        """Runs its body for a tile that has results to store."""
        yield

    @property
    def _steps(self) -> Size:
        return ceil_div(self.depth, ROW_BYTES // self.multiplier.left.bytes)

    def variants(self, launch: CudaLaunch, least_rows: int = 1) -> list[tuple[int, Variant]]:
        """The plan for the example's rows, and one for many more if that is much better there."""
        sizes = map(launch.estimate, (self.batches, self.parts * self.columns, self._steps))
        planner = Planner(launch.gpu, self.multiplier, *sizes, may_split=self.may_split)
        limit = max(launch.estimate(self.rows), least_rows)
        usual, large = planner.best(limit), planner.best(max(limit, _MANY_ROWS))
        while not isinstance(self.rows, int) and limit < _MANY_ROWS:
            if planner.cycles(usual, 2 * limit) > _WORTH_A_KERNEL * planner.cycles(
                large, 2 * limit
            ):
                few = smaller(self.rows, limit)
                return [
                    (limit, lambda own: self._run(own, usual, few)),
                    (0, lambda own: self._run(own, large, self.rows)),
                ]
            limit *= 2
        return [(0, lambda own: self._run(own, usual, self.rows))]

    def run(self, launch: CudaLaunch) -> list[Tensor]:
        run_by_rows(launch, self.rows, self.variants(launch))
        return []

    def _run(self, launch: CudaLaunch, plan: Plan, rows: Size) -> Tensor:
        if plan.splits == 1:
            return self._run_tiles(launch, plan, self.sink(launch))
        first = launch.another()
        first.only_if = launch.only_if
        shape = (plan.splits * self.parts, self.batches, rows, self.columns)
        partials = first.temporary(TensorType(shape, self.multiplier.total))

        def save(kernel: Kernel, position: Sequence[Index], totals: Sequence[Scalar]) -> None:
            for part, total in enumerate(totals):
                kernel[partials].store([kernel.place[1] * self.parts + part, *position], total)

        width = Width.dividing([self.columns], lanes_for([self.multiplier.total]))
        return self._add_splits(launch, self._run_tiles(first, plan, Sink(save, width)))

    def _run_tiles(self, launch: CudaLaunch, plan: Plan, sink: Sink) -> Tensor:
        tiling, sources = plan.tiling, self.sources(launch)
        if isinstance(self._steps, int):
            stages = min(tiling.stages, -(-self._steps // plan.splits) + 1)
            tiling = tiling._replace(stages=stages)
        launch.threads = tiling.threads
        launch.note((plan, sink.width))
        row_tiles, each = ceil_div(self.rows, tiling.rows), tiling.columns // self.parts
        together = larger(smaller(row_tiles, _ROW_TILES_TOGETHER), 1)

        def body(kernel: Kernel) -> None:
            batch, split, row_group, column_tile, row_tile = kernel.place
            first_row = (row_group * kernel.size(together) + row_tile) * tiling.rows
            first_column, all_steps = column_tile * each, kernel.size(self._steps)
            share = kernel.size(ceil_div(self._steps, plan.splits))
            steps = share if plan.splits == 1 else minimum(share, all_steps - split * share)

            def finish(kernel: Kernel) -> None:
                rows = kernel.size(self.rows) - first_row
                columns = kernel.size(self.columns) - first_column
                for row, column, totals in stage.each_vector(
                    kernel, tiling.threads, rows, columns, self.parts
                ):
                    sink.store(kernel, [batch, first_row + row, first_column + column], totals)

            def right_row(row: Index) -> Index:
                if self.parts == 1:
                    return first_column + row
                return row // each * kernel.size(self.columns) + first_column + row % each

            for _ in if_below(first_row, kernel.size(self.rows)):
                for _ in self.if_needed(first_row, first_column + each):
                    (left, right), threads = sources(kernel, batch), tiling.threads
                    dtypes = self.multiplier.left, self.multiplier.right
                    loaders = (
                        Loader(left, lambda row: first_row + row, tiling.rows, threads, dtypes[0]),
                        Loader(right, right_row, tiling.columns, threads, dtypes[1]),
                    )
                    stage = self._multiply(kernel, tiling, loaders, split * share, steps)
                    at_width(kernel, sink.width, finish)

        grid = [self.batches, plan.splits, ceil_div(row_tiles, _ROW_TILES_TOGETHER)]
        flops = 2 * self.batches * self.rows * self.parts * self.columns * self.depth
        return launch.run(self.name, [*grid, ceil_div(self.columns, each), together], body, flops)[
            0
        ]

    def _multiply(
        self,
        kernel: Kernel,
        tiling: Tiling,
        loaders: tuple[Loader, Loader],
        first_step: Index,
        steps: Index,
    ) -> Stage:
        stage_rows, ahead = tiling.rows + tiling.columns, tiling.stages - 1
        panel_bytes = tiling.stages * stage_rows * ROW_BYTES
        panels = Panel.allocate(kernel, max(panel_bytes, Stage.bytes(tiling.rows, tiling.columns)))
        zeros = Totals.zeros(
            tiling.rows // tiling.warps_down,
            tiling.columns // tiling.warps_across,
            self.multiplier.total,
        )
        warp = thread_number() // WARP
        warp_row = warp // tiling.warps_across * zeros.rows
        warp_column = warp % tiling.warps_across * zeros.columns

        def pair(step: Index) -> tuple[Panel, Panel]:
            left = panels.below(step % tiling.stages * stage_rows)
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
            totals = self.multiplier.multiply(
                zeros.holding(sums), left.below(warp_row), right.below(warp_column)
            )
            for finish in finishers:
                finish()
            return totals.values

        for step in loop(0, ahead):
            for finish in start_loading(step):
                finish()
        totals = zeros.holding(fold(SCALARS, (0, steps, 1), zeros.values, turn))
        stage = Stage(panels.start, tiling.rows, tiling.columns, self.multiplier.total)
        stage.save(totals, warp_row, warp_column)
        return stage

    def _add_splits(self, launch: CudaLaunch, saved: Tensor) -> Tensor:
        partials, sink = launch.input(saved), self.sink(launch)
        count, layers = self.batches * self.rows * self.columns, range(saved.shape[0])

        def add(kernel: Kernel) -> None:
            sizes = [kernel.size(size) for size in (self.batches, self.rows, self.columns)]
            for flat in own_vectors(kernel, launch.threads, sink.width, count):
                position = unravel(flat, sizes)
                terms = [kernel[partials].load([layer, *position]) for layer in layers]
                totals = [
                    sum(terms[part + self.parts :: self.parts], terms[part])
                    for part in range(self.parts)
                ]
                sink.store(kernel, position, kernel.vectors.evaluate(totals))

        grid = [ceil_div(count, launch.threads * sink.width.lanes)]
        body = partial(at_width, width=sink.width, body=add)
        return launch.run(f"{self.name}_splits", grid, body)[0]
