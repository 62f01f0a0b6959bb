"""Scatter in place. Workgroups split the destination, so updates to an element keep their order."""

from torchkiln.analysis.layout import locate
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Scatter
from torchkiln.dialect.scalar import Scalar, select
from torchkiln.ir.index import Index, minimum, to_index
from torchkiln.ir.sizes import ceil_div
from torchkiln.lowering.cpu.elementwise.prologues import prologue_pays
from torchkiln.lowering.cpu.elementwise.rematerialization import rematerialize
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import fold, if_below, if_within, loop
from torchkiln.lowering.kernels.family import estimated
from torchkiln.lowering.kernels.formulas import Point
from torchkiln.lowering.kernels.kernel import Kernel, Run
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.prologues import Prologue
from torchkiln.lowering.kernels.vectors import Mask, Scalars, integer

_BLOCK_COLUMNS, _HELD_VECTORS = 256, 8
_LEAST_BANDED_WIDTH, _BAND_ELEMENTS, _MOST_BANDS = 64, 1 << 19, 8
_LOST_WORKERS = 4  # A map would have them all, so only a cheap one becomes a prologue.


def plan(op: Scatter, launch: CpuLaunch) -> Plan:
    target = launch.updating(op.destination, op.result)
    rematerialize(launch, op.updates)
    rows, (height, width) = launch.input(op.rows), op.destination.shape
    # Rows that are gathered only to be added, as in an embedding bag, need not be stored between.
    may_fuse = (
        width != 1 and op.updates.dtype is F32 and not launch.is_private(locate(op.updates)[0])
    )
    fuses = may_fuse and prologue_pays(op, op.updates, _LOST_WORKERS)
    updates = Prologue(launch, op.updates) if fuses else launch.input(op.updates)

    # Each band of rows goes through all of the indices, which only wide rows can make up for.
    is_wide = estimated(width) >= _LEAST_BANDED_WIDTH
    bands = (
        min(ceil_div(estimated(op.updates.type.count), _BAND_ELEMENTS), _MOST_BANDS)
        if is_wide
        else 1
    )

    def load(kernel: Kernel, position: list[Index], mask: Mask) -> Scalar:
        if isinstance(updates, Prologue):
            return updates.load(kernel, [Point(position, mask)])[0]
        return kernel[updates].load(position, mask)

    def merge_run(kernel: Kernel, row: Index, run: Run, columns: list[Index], mask: Mask) -> None:
        """Merges a run of updates to one row in registers, and in their order."""

        def merged(update: Index, totals: list[Scalar]) -> list[Scalar]:
            news = (load(kernel, [update, column], mask) for column in columns)
            return list(map(op.merge, totals, news))

        olds = [kernel[target].load([row, column], mask) for column in columns]
        for column, total in zip(columns, fold(kernel.vectors, (*run, 1), olds, merged)):
            kernel[target].store([row, column], total, mask)

    def by_vectors(kernel: Kernel) -> None:
        vectors, columns, count = kernel.vectors, kernel.size(width), kernel.size(op.rows.shape[0])
        start, step = kernel.place[0] * _BLOCK_COLUMNS, _HELD_VECTORS * vectors.lanes
        stop = minimum(start + _BLOCK_COLUMNS, columns)
        whole = start + (stop - start) // step * step
        top, bottom = (kernel.size(height) * (kernel.place[1] + i) // bands for i in (0, 1))

        def take_run(update: Index, carried: list[Scalar]) -> list[Scalar]:
            """Carries the first update of the current run, which it merges at its last."""
            named, following = (
                kernel[rows].element([minimum(update + i, count - 1)]) for i in (0, 1)
            )
            ends = vectors.now(
                named.compare("ne", following) | integer(update + 1).equals(integer(count))
            )
            run = to_index(vectors.number(carried[0])), update + 1
            for row in if_within(vectors, select(ends, named - integer(top), -1), bottom - top):
                for column in loop(start, whole, step) if width not in range(step) else ():
                    held = [column + at for at in range(0, step, vectors.lanes)]
                    merge_run(kernel, top + row, run, held, None)
                for column in loop(whole, stop, vectors.lanes) if width % step != 0 else ():
                    merge_run(kernel, top + row, run, [column], vectors.tail_mask(column, columns))
            return [select(ends, integer(update + 1), carried[0])]

        fold(Scalars(), (0, count, 1), [integer(0)], take_run)

    def elementwise(kernel: Kernel) -> None:
        """Scatters single elements without a branch, which a mask's picks would keep
        mispredicting.
        """
        for _ in if_below(0, kernel.size(height)):
            for update in loop(0, kernel.size(op.rows.shape[0])):
                named = kernel[rows].element([update])
                is_inside = (named >= 0) & (named < integer(kernel.size(height)))
                at: list[Index] = [to_index(kernel.vectors.number(select(is_inside, named, 0))), 0]
                old = kernel[target].element(at)
                new = op.merge(old, load(kernel, [update, 0], None))
                kernel[target].store(at, select(is_inside, new, old))

    body = elementwise if width == 1 else by_vectors
    return Plan("scatter", launch, [ceil_div(width, _BLOCK_COLUMNS), bands], body)
