"""Matmul, with the right-hand side packed into panels."""

from dataclasses import replace

from torchkiln.analysis.layout import Groups
from torchkiln.common.cpus import CACHE_LINE, Machine
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Fused, Matmul, build
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import Shape, Size, ceil_div, largest_divisor, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.elementwise.prologues import Prologue, prologue_for, streams_of
from torchkiln.lowering.cpu.gemm.gemv import multiply_row, take_in_row
from torchkiln.lowering.cpu.gemm.loops import (
    Block,
    Finished,
    Pieces,
    Product,
    leaves_cache,
    points_of,
)
from torchkiln.lowering.cpu.gemm.micro import micro_kernel_for
from torchkiln.lowering.cpu.gemm.micro.floats import Fma
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel, Rows
from torchkiln.lowering.cpu.gemm.panels import share_with_lookups
from torchkiln.lowering.cpu.gemm.register_tile import Tile, pitch_for
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Epilogue, Point, vectors_along
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan

_MOST_BLOCK_ROWS = 288
_LEAST_DYNAMIC_ROWS = 128  # The example may be far smaller than real inputs.
# Where rows outweigh the weights, blocks are short, and each prefetches the next one's rows.
_SHORT_ROWS = 42
_LEAST_SHORT_BLOCKS = 9
_MOST_SHORT_WEIGHTS = 3  # In second-level caches.


def plan(op: Matmul, launch: CpuLaunch) -> Plan:
    micro = micro_kernel_for(launch.machine, op.lhs, op.rhs)
    lhs, tile = micro.left_operand(op), micro.tile(launch.estimate(op.type.shape[-1]), op.parts)
    packed = tile.encoding.pack_matrix(op.rhs, tile.columns, op.parts)
    name, corrected = f"matmul{micro.suffix}", micro.corrected(op, op.rhs)

    def finish(_results: list[Tensor]) -> list[Tensor]:
        if op.parts == 1:
            share_with_lookups(op.rhs, packed)
        return []

    planned = plan_product(corrected, launch, name, micro, tile, lhs, packed, op.parts)
    return replace(planned, finish=finish)


def _most_block_rows(machine: Machine, tile: Tile, depth: int) -> int:
    """Half of the cache may hold the rows, and half their parked sums."""
    room = machine.l2_bytes // 2 // F32.bytes
    # Past some depth, passing over the weights again costs more than rows that leave the cache.
    return min(_MOST_BLOCK_ROWS, max(room // depth, _MOST_BLOCK_ROWS // 2), room // tile.columns)


def _block_rows(launch: CpuLaunch, tile: Tile, rows: Size, depth: Size) -> int:
    """How many share a pass over the weights."""
    limit = _most_block_rows(launch.machine, tile, launch.estimate(depth))
    count = launch.estimate(rows)
    count = count if isinstance(rows, int) else max(count, _LEAST_DYNAMIC_ROWS)
    blocks = -(-count // limit)
    for even in range(blocks, blocks + blocks // 2 + 1) if isinstance(rows, int) else ():
        if count % even == 0:
            return count // even
    return tile.count(-(-count // blocks) if blocks > 1 else limit) * tile.rows


def _short_rows(launch: CpuLaunch, tile: Tile, rows: Size, packed: Tensor) -> int | None:
    cache, (panels, depth) = launch.machine.l2_bytes, packed.shape[-3:-1]
    if not (isinstance(panels, int) and isinstance(depth, int)):
        return None
    is_tall = launch.estimate(rows) >= _LEAST_SHORT_BLOCKS * _SHORT_ROWS
    weight_bytes = packed.dtype.bytes * panels * depth * tile.columns
    fits = (
        weight_bytes <= _MOST_SHORT_WEIGHTS * cache
        and F32.bytes * depth * _SHORT_ROWS <= cache // 2
    )
    even = largest_divisor(rows, _SHORT_ROWS * 5 // 4, _SHORT_ROWS * 2 // 3)
    even = even if even and -even % tile.rows <= even // 12 else None
    return even or tile.count(_SHORT_ROWS) * tile.rows if is_tall and fits else None


def _staged(
    kernel: Kernel, prologue: Prologue, start: list[Index], count: Index, most: int, depth: int
) -> Rows:
    (batch, first_row), pitch = start, pitch_for(depth)
    block = kernel.scratch(F32, most * pitch)
    for row in loop(0, count):
        for columns in vectors_along(kernel.vectors, depth):
            points = [Point([batch, first_row + row, at], mask) for at, mask in columns]
            for (at, _), value in zip(columns, prologue.load(kernel, points)):
                block.store(row * pitch + at, value)
    return Rows(block, lambda row: row * pitch, 1)


def _weights(launch: CpuLaunch, packed: Tensor, batch: Shape) -> Operand:
    """As `[batch, panel]`."""
    shape = (*batch, *packed.shape[-3:])
    spread = build.broadcast(packed, shape) if batch else build.reshape(packed, shape)
    return launch.input(spread).grouped([range(len(batch)), [len(batch)]])


def plan_product(
    op: Fused,
    launch: CpuLaunch,
    name: str,
    micro: MicroKernel,
    tile: Tile,
    lhs: Tensor,
    packed: Tensor,
    parts: int = 1,
) -> Plan:
    """`lhs[..., M, K]` by `packed[..., panels, K, columns]`, finished by the op's epilogue."""
    shape, rank, estimate = op.type.shape, op.type.rank, launch.estimate
    # With shared weights, every leading axis counts as rows.
    split = 0 if product(packed.shape[:-3]) == 1 else rank - 2
    groups: Groups = [range(split), range(split, rank - 1), [rank - 1]]
    batches, rows, columns = (product(shape[axis] for axis in group) for group in groups)
    (panels, depth), length = packed.shape[-3:-1], estimate(lhs.shape[-1])
    short_rows = _short_rows(launch, tile, rows, packed)
    # Workers that shared a block would each compute its prologue.
    may_stage = short_rows and isinstance(micro, Fma) and lhs.shape[:-1] == shape[:-1]
    prologue = prologue_for(op, lhs, launch, 1, groups) if may_stage else None
    if batches * rows == 1:
        take_in_row(launch, lhs)
    source = prologue or launch.input(
        build.broadcast(lhs, (*shape[:-1], lhs.shape[-1])), micro.reads
    ).grouped(groups)
    weights, epilogue = _weights(launch, packed, shape[:split]), Epilogue(launch, op, groups)

    block_rows = short_rows or _block_rows(launch, tile, rows, depth)
    block_rows = int(min(block_rows, micro.most_rows(estimate(depth))))
    block, typical_rows = Block(tile, [block_rows]), min(block_rows, estimate(rows))
    # Prefetching too fast costs less than too slowly, so allow for fewer rows than the example's.
    sharers = tile.count(typical_rows if isinstance(rows, int) else -(-typical_rows // 2))
    # Few weights may well stay in the cache, where a prefetch costs as much as the load.
    is_small = packed.dtype.bytes * estimate(packed.type.count) <= launch.machine.l2_bytes // 4
    pieces = Pieces(launch, block, estimate(depth), panels, keeps_blocks=bool(short_rows))
    flops = 2 * op.type.count * parts * lhs.shape[-1]
    light_flops = estimate(flops) if epilogue.is_light else 0
    prefetches = leaves_cache(launch, op)
    streams = [x for x in streams_of(source) if short_rows and x.layout.stride(-1) == 1]

    def body(kernel: Kernel) -> None:
        batch, row_block = kernel.place
        first_row, packs = row_block * block_rows, kernel[weights]
        even = isinstance(rows, int) and rows % block_rows == 0
        count = block_rows if even else minimum(kernel.size(rows) - first_row, block_rows)

        def finish(panel: Index, finished: Finished) -> None:
            placed = [([batch, first_row + row], sums) for (row,), sums in finished]
            epilogue.store_each(kernel, points_of(kernel, placed, panel, columns, parts))

        def prefetch(panel: Index, position: list[Index]) -> None:
            row, width = first_row + position[0], tile.columns // parts
            if prefetches:
                epilogue.prefetch(kernel, [batch, row], panel * width, width)
            for stream in streams:
                line = CACHE_LINE // stream.dtype.bytes
                share = -(-length // (line * estimate(panels))) * line
                for at in loop(0, share, line):
                    kernel[stream].prefetch([batch, row + block_rows, panel * share + at])

        if isinstance(source, Prologue):
            left = _staged(kernel, source, [batch, first_row], count, block_rows, length)
        else:
            matrix, stride = kernel[source], kernel.size(source.layout.stride(-1) or 0)
            is_even = source.layout.starts_rows_at_multiples(4)
            left = Rows(
                matrix.memory, lambda i: matrix.at.offset([batch, first_row + i]), stride, is_even
            )
            left = micro.prepare(kernel, left, count, block_rows, length)
        own = pieces.own(kernel, lambda panel: packs.at.offset([batch, panel]))
        if rows == 1:
            for panel, start, _ in own:
                place = (packs.memory, start, kernel.size(depth))
                finish(panel, [([0], multiply_row(tile, left, *place, prefetches=not is_small))])
            return
        steps = [(kernel.size(depth), left.stride)]
        Product(kernel, block, left.memory, steps, packs.memory, sharers, light_flops).run(
            own,
            [count],
            lambda row: left.start_of(row[0]),
            finish,
            prefetch if prefetches or streams else None,
        )

    return Plan(name, launch, [batches, ceil_div(rows, block_rows)], body, flops)
