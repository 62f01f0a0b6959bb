"""A block of rows times a run of weight panels: the loops that matmul and convolution share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torchkiln.common.cpus import Machine
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, minimum, unravel
from torchkiln.ir.sizes import Size, largest_divisor
from torchkiln.lowering.cpu.tiles import Panel, Parked, Tile, accumulate
from torchkiln.lowering.kernels.control import if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import Mask

Loops = Sequence[tuple[Index, Index]]  # Nested (count, stride).

BLOCK_BYTES = 64 << 10  # Of weights, to stay near the first-level cache while rows pass over them.
LEAST_FLOPS = 1 << 18  # In a workgroup.
# Finishing a tile from its registers unrolls the epilogue, which takes longer to compile. It pays
# in an op of some size whose depth is so small that the epilogue is a fair share of the time.
_SHALLOW = 160
_WORTH_UNROLLING = 1 << 21


def split_depth(depth: Loops, limit: int) -> tuple[Loops, Loops]:
    """Outer loops over blocks, and inner ones of about `limit` steps at most."""
    steps = 1
    for level in reversed(range(len(depth))):
        count, stride = depth[level]
        if not isinstance(count, int):
            break
        if steps * count > limit:
            part = largest_divisor(count, limit // steps, -(-limit // steps // 4)) or count
            outer, inner = (count // part, stride * part), (part, stride)
            return [*depth[:level], outer], [
                *[inner] * (part > 1 or steps == 1),
                *depth[level + 1 :],
            ]
        steps *= count
    return [], depth


def spread(machine: Machine, pieces: int, others: int, flops_each: int) -> int:
    """How many of `pieces` a workgroup takes, where the rest of the grid has `others` places."""
    wanted = -(-machine.workgroups // others)
    return min(pieces, max(pieces // wanted, LEAST_FLOPS // max(flops_each, 1), 1))


@dataclass(frozen=True)
class Product:
    kernel: Kernel
    tile: Tile
    source: Memory
    depth: Loops
    weights: Memory
    most_rows: int
    typical_rows: int
    light_flops: int = 0  # Of the whole op, if its epilogue is light enough to unroll.

    def run(
        self,
        panels: Iterator[tuple[Index, Index]],
        rows: Index,
        row_offset: Callable[[Index], Index],
        finish: Callable[[Index, Index, Sequence[Scalar]], None],
        prefetch: Callable[[Index, Index], None] | None = None,
    ) -> None:
        """For each (panel, its offset): multiply, then `finish(panel, row, totals)` each row.

        A shallow tile ends too soon to hide its stores, so it calls `prefetch(panel, row)` first.
        """
        tile = self.tile
        outer, inner = split_depth(self.depth, BLOCK_BYTES // (tile.columns * 4))
        blocks, block_steps = _count(outer), _count(inner)
        sharers = tile.count(self.typical_rows)
        is_shallow = blocks == 1 and isinstance(block_steps, int) and block_steps <= _SHALLOW
        parked = None
        if not (is_shallow and self.light_flops >= _WORTH_UNROLLING):
            parked = Parked(tile, self.kernel.scratch(tile.dtype, self.most_rows * tile.columns))
        for panel, offset in panels:
            for block in loop(0, blocks):
                places = unravel(block, [count for count, _ in outer])
                shift = sum((place * stride for place, (_, stride) in zip(places, outer)), 0)
                start = offset + block * block_steps * tile.columns
                for number, members in tile.cover(rows):
                    if prefetch and is_shallow:
                        for row in members:
                            prefetch(panel, row)
                    ahead = start + block_steps * (
                        tile.columns + minimum(number, sharers - 1) * -(-tile.columns // sharers)
                    )
                    weights = Panel(self.weights, start, ahead, sharers)
                    starts = [row_offset(row) + shift for row in members]
                    multiply = partial(accumulate, tile, self.source, starts, inner, weights)
                    if parked is None:
                        totals = multiply()
                        for i, row in enumerate(members):
                            finish(panel, row, totals[i * tile.width : (i + 1) * tile.width])
                        continue
                    slots = members if blocks != 1 else range(len(members))
                    parked.save(slots, multiply(parked.resume(slots, block)))
                    for _ in if_below(blocks - 2, block):
                        for row in loop(members[0], members[-1] + 1):
                            finish(panel, row, parked.row(row if blocks != 1 else row - members[0]))


def _count(loops: Loops) -> Index:
    total: Index = 1
    for count, _ in loops:
        total = total * count
    return total


def vectors_of(
    kernel: Kernel, totals: Sequence[Scalar], panel: Index, columns: Size, parts: int = 1
) -> Iterator[tuple[Index, Sequence[Scalar], Mask]]:
    """Each vector of a finished row: its column, its accumulators and its mask."""
    lanes, total, width = kernel.vectors.lanes, kernel.size(columns), len(totals) // parts
    exact = isinstance(total, int) and total % (width * lanes) == 0
    for vector in range(width):
        column = (panel * width + vector) * lanes
        for _ in if_below(column, total, is_certain=exact or vector == 0):
            yield column, totals[vector::width], kernel.vectors.tail_mask(column, total)
