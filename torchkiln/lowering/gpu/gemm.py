"""The tiled GEMM that matmul, convolution and the distances share.

A block takes a tile of the result along K, with a panel of each operand at each step. Where tiles
are too few to fill the card, blocks split K, and a second kernel adds their parts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torchkiln.common.gpus import Gpu
from torchkiln.dialect import Fused
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, minimum, unravel
from torchkiln.ir.sizes import Size, ceil_div, larger, smaller
from torchkiln.ir.tensor import TensorType
from torchkiln.lowering.gpu.gemm_schedule import BlockSchedule, CostModel
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.mma import BlockTile, Mma
from torchkiln.lowering.gpu.operands import ROW_BYTES, GlobalMatrix, TileRows
from torchkiln.lowering.gpu.sinks import Sink
from torchkiln.lowering.gpu.vectors import Width
from torchkiln.lowering.gpu.widths import at_width, own_vectors
from torchkiln.lowering.kernels.control import if_below
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

Operands = Callable[[Kernel, Index], tuple[GlobalMatrix, GlobalMatrix]]  # By batch.
Variant = Callable[[GpuLaunch], Plan]

ROW_TILES_TOGETHER = 8  # Blocks that run at once then share rows as well as columns in the cache.


def by_rows(launch: GpuLaunch, rows: Size, variants: Sequence[tuple[int, Variant]]) -> Plan:
    """Builds a kernel for each range of rows, of which each call runs one.

    A variant runs for rows above the limit before it, up to its own. The last has no limit.
    """
    written, passed = None, 0
    for position, (limit, variant) in enumerate(variants, 1):
        own = launch.another()
        own.written_so_far, own.is_last_writer = written, position == len(variants)
        own.only_if = _is_positive(rows - passed) if passed else 1
        own.only_if *= 1 if own.is_last_writer else _is_positive(limit + 1 - rows)
        written, passed = variant(own), limit
    assert written
    return written


def _is_positive(size: Size) -> Size:
    return smaller(larger(size, 0), 1)


@dataclass(frozen=True, kw_only=True)
class Gemm(ABC):
    """A batch of products of `[rows, K]` by `[parts × columns, K]`."""

    op: Fused
    name: str
    mma: Mma
    batches: Size
    rows: Size
    columns: Size
    k_size: Size
    parts: int = 1
    may_split: bool = True

    @abstractmethod
    def sources(self, launch: GpuLaunch) -> Operands: ...

    @abstractmethod
    def sink(self, launch: GpuLaunch) -> Sink:
        """Returns where to store the accumulators, by positions `[batch, row, column]`."""

    def if_needed(self, first_row: Index, column_end: Index) -> Iterator[None]:
        """Runs its body for a tile that has results to store."""
        yield

    @property
    def steps(self) -> Size:
        return ceil_div(self.k_size, ROW_BYTES // self.mma.left.bytes)

    @property
    def flops(self) -> Size:
        return 2 * self.batches * self.rows * self.parts * self.columns * self.k_size

    def cost_model(self, gpu: Gpu) -> CostModel:
        batches, columns, steps = map(estimated, (self.batches, self.columns, self.steps))
        return CostModel(gpu, self.mma, batches, self.parts * columns, steps, self.may_split)

    def schedules(self, gpu: Gpu, least_rows: int = 1) -> Iterator[BlockSchedule]:
        rows = max(estimated(self.rows), least_rows)
        return self.cost_model(gpu).schedules(rows, are_dynamic=not isinstance(self.rows, int))

    def variants(self, schedule: BlockSchedule) -> list[tuple[int, Variant]]:
        """Returns the kernel for each range of rows, as `by_rows` takes them."""
        if schedule.most_rows is None or schedule.beyond is None:
            return [(0, partial(self._plan, schedule, self.rows))]
        few = partial(self._plan, schedule, smaller(self.rows, schedule.most_rows))
        return [(schedule.most_rows, few), *self.variants(schedule.beyond)]

    def _plan(self, schedule: BlockSchedule, rows: Size, launch: GpuLaunch) -> Plan:
        if schedule.splits == 1:
            return self._plan_tiles(launch, schedule, self.sink(launch))
        first = launch.another()
        first.only_if = launch.only_if
        shape = (schedule.splits * self.parts, self.batches, rows, self.columns)
        partials = first.temporary(TensorType(shape, self.mma.total))

        def save(kernel: Kernel, position: Sequence[Index], accs: Sequence[Scalar]) -> None:
            for part, total in enumerate(accs):
                kernel[partials].store([kernel.place[1] * self.parts + part, *position], total)

        width = Width.dividing([self.columns], launch.lanes_for([self.mma.total]))
        return self._add_splits(
            launch, schedule.splits, self._plan_tiles(first, schedule, Sink(save, width))
        )

    def _plan_tiles(self, launch: GpuLaunch, schedule: BlockSchedule, sink: Sink) -> Plan:
        tiling, sources = schedule.tiling, self.sources(launch)
        if isinstance(self.steps, int):  # Further buffers would never be filled.
            buffers = min(tiling.buffers, ceil_div(self.steps, schedule.splits) + 1)
            tiling = tiling._replace(buffers=buffers)
        launch.threads = tiling.threads
        launch.note((schedule, sink.width))
        row_tiles, each = ceil_div(self.rows, tiling.rows), tiling.columns // self.parts
        together = larger(smaller(row_tiles, ROW_TILES_TOGETHER), 1)

        def body(kernel: Kernel) -> None:
            batch, split, row_group, column_tile, row_tile = kernel.place
            first_row = (row_group * kernel.size(together) + row_tile) * tiling.rows
            first_column, all_steps = column_tile * each, kernel.size(self.steps)
            share = kernel.size(ceil_div(self.steps, schedule.splits))
            steps = share if schedule.splits == 1 else minimum(share, all_steps - split * share)

            def store(kernel: Kernel, row: Index, column: Index, accs: Sequence[Scalar]) -> None:
                sink.store(kernel, [batch, first_row + row, first_column + column], accs)

            def right_row(row: Index) -> Index:
                if self.parts == 1:
                    return first_column + row
                return row // each * kernel.size(self.columns) + first_column + row % each

            for _ in if_below(first_row, kernel.size(self.rows)):
                for _ in self.if_needed(first_row, first_column + each):
                    left, right = sources(kernel, batch)
                    tile = BlockTile(
                        tiling=tiling,
                        left=TileRows(left, lambda row: first_row + row),
                        right=TileRows(right, right_row),
                        first_step=split * share,
                        steps=steps,
                        parts=self.parts,
                        rows=kernel.size(self.rows) - first_row,
                        columns=kernel.size(self.columns) - first_column,
                        store=store,
                        width=sink.width,
                    )
                    self.mma.for_tiling(tiling).compute(kernel, tile)

        grid = [self.batches, schedule.splits, ceil_div(row_tiles, ROW_TILES_TOGETHER)]
        grid += [ceil_div(self.columns, each), together]
        return Plan(self.name, launch, grid, body, self.flops)

    def _add_splits(self, launch: GpuLaunch, splits: int, saved: Plan) -> Plan:
        partials, sink = launch.input(saved), self.sink(launch)
        count, layers = self.batches * self.rows * self.columns, range(splits * self.parts)

        def add(kernel: Kernel) -> None:
            sizes = [kernel.size(size) for size in (self.batches, self.rows, self.columns)]
            for flat in own_vectors(kernel, launch.threads, sink.width, count):
                position = unravel(flat, sizes)
                terms = [kernel[partials].load([layer, *position]) for layer in layers]
                accs = [
                    sum(terms[part + self.parts :: self.parts], terms[part])
                    for part in range(self.parts)
                ]
                sink.store(kernel, position, kernel.vectors.evaluate(accs))

        grid = [ceil_div(count, launch.threads * sink.width.lanes)]
        body = partial(at_width, width=sink.width, body=add)
        return Plan(f"{self.name}_splits", launch, grid, body)


@dataclass
class TiledGemm(Family[BlockSchedule]):
    NAME = "gemm"

    product: Gemm
    launch: GpuLaunch

    def schedules(self) -> Iterator[BlockSchedule]:
        return self.product.schedules(self.launch.gpu)

    def cycles(self, schedule: BlockSchedule) -> float:
        return self.product.cost_model(self.launch.gpu).cycles(
            schedule, estimated(self.product.rows)
        )

    def emit(self, schedule: BlockSchedule) -> Plan:
        return by_rows(self.launch, self.product.rows, self.product.variants(schedule))
