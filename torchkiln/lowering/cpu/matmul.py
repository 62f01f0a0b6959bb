"""Matmul, with the right-hand side packed into panels."""

from dataclasses import replace

from torchkiln.analysis.layout import Groups
from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Fused, Matmul, build
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import Size, ceil_div, largest_divisor, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.micro import micro_kernel_for
from torchkiln.lowering.cpu.micro.floats import Fma
from torchkiln.lowering.cpu.micro.interface import MicroKernel, Rows
from torchkiln.lowering.cpu.packing import share_with_lookups
from torchkiln.lowering.cpu.panels import Block, Finished, Pieces, Product, leaves_cache, points_of
from torchkiln.lowering.cpu.prologues import Prologue, prologue_for
from torchkiln.lowering.cpu.tiles import Tile, pitch_for
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Epilogue, Point, vectors_along
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_MOST_BLOCK_ROWS = 288
_LEAST_STAGED_ROWS = 32
_STAGED_BLOCKS = 24
_LEAST_DYNAMIC_ROWS = 128  # The example may be far smaller than real inputs.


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


def _prologue(
    op: Fused, launch: CpuLaunch, micro: MicroKernel, lhs: Tensor, groups: Groups
) -> Prologue | None:
    """Only for so many rows that workers need not share them, and each compute them again."""
    depth, is_whole = lhs.shape[-1], lhs.shape[:-1] == op.type.shape[:-1]
    if not (isinstance(op, Matmul) and isinstance(micro, Fma) and isinstance(depth, int)):
        return None
    rows = launch.estimate(product(lhs.shape[axis] for axis in groups[1])) if is_whole else 0
    fits = F32.bytes * depth * _LEAST_STAGED_ROWS <= launch.machine.l2_bytes // 2
    pays = fits and rows >= _STAGED_BLOCKS * _LEAST_STAGED_ROWS // 2
    return prologue_for(op, lhs, launch, 1, groups) if pays else None


def _staged_rows(launch: CpuLaunch, tile: Tile, rows: Size, depth: int) -> int:
    room = launch.machine.l2_bytes // 4 // (F32.bytes * depth)
    most = max(min(room, launch.estimate(rows) // _STAGED_BLOCKS), _LEAST_STAGED_ROWS)
    most = min(most, _MOST_BLOCK_ROWS)
    return largest_divisor(rows, most + most // 4, most * 3 // 4) or most // tile.rows * tile.rows


def _staged(
    kernel: Kernel, prologue: Prologue, start: list[Index], count: Index, most: int, depth: int
) -> Rows:
    vectors, (batch, first_row) = kernel.vectors, start
    pitch = pitch_for(depth)
    block = kernel.scratch(F32, most * pitch)
    for row in loop(0, count):
        for columns in vectors_along(vectors, depth):
            points = [Point([batch, first_row + row, at], mask) for at, mask in columns]
            for point, value in zip(points, prologue.load(kernel, points)):
                block.store(row * pitch + point.position[-1], value)
    return Rows(block, lambda row: row * pitch, 1)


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
    shape, rank = op.type.shape, op.type.rank
    # With shared weights, every leading axis counts as rows.
    split = 0 if product(packed.shape[:-3]) == 1 else rank - 2
    groups = [range(split), range(split, rank - 1), [rank - 1]]
    batches, rows, columns = (product(shape[axis] for axis in group) for group in groups)
    panels, depth = packed.shape[-3:-1]
    prologue = _prologue(op, launch, micro, lhs, groups)
    if prologue is None:
        rows_of_lhs = build.broadcast(lhs, (*shape[:-1], lhs.shape[-1]))
        source = launch.input(rows_of_lhs, micro.reads).grouped(groups)
    spread_out = (
        build.broadcast(packed, (*shape[:split], *packed.shape[-3:]))
        if split
        else build.reshape(packed, packed.shape[-3:])
    )
    weights = launch.input(spread_out).grouped([range(split), [split]])
    epilogue = Epilogue(launch, op, groups)

    estimate = launch.estimate
    block_rows = _block_rows(launch, tile, rows, depth)
    block_rows = int(min(block_rows, micro.most_rows(estimate(depth))))
    block_rows = _staged_rows(launch, tile, rows, estimate(depth)) if prologue else block_rows
    row_blocks, typical_rows = ceil_div(rows, block_rows), min(block_rows, estimate(rows))
    # Prefetching too fast costs less than too slowly, so allow for fewer rows than the example's.
    sharing_rows = typical_rows if isinstance(rows, int) else -(-typical_rows // 2)
    block, sharers = Block(tile, [block_rows]), tile.count(sharing_rows)
    pieces = Pieces(launch, block, estimate(depth), panels, is_staged=bool(prologue))
    flops = 2 * op.type.count * parts * lhs.shape[-1]
    light_flops = estimate(flops) if epilogue.is_light else 0
    prefetches = leaves_cache(launch, op)

    def body(kernel: Kernel) -> None:
        batch, row_block = kernel.place
        first_row, packs = row_block * block_rows, kernel[weights]
        even = isinstance(rows, int) and rows % block_rows == 0
        count = block_rows if even else minimum(kernel.size(rows) - first_row, block_rows)

        def finish(panel: Index, finished: Finished) -> None:
            placed = [([batch, first_row + row], sums) for (row,), sums in finished]
            epilogue.store_each(kernel, points_of(kernel, placed, panel, columns, parts))

        def prefetch(panel: Index, row: list[Index]) -> None:
            width = tile.columns // parts
            epilogue.prefetch(kernel, [batch, first_row + row[0]], panel * width, width)

        if prologue:
            left = _staged(kernel, prologue, [batch, first_row], count, block_rows, estimate(depth))
        else:
            matrix, stride = kernel[source], kernel.size(source.layout.stride(-1) or 0)
            left = Rows(matrix.memory, lambda i: matrix.at.offset([batch, first_row + i]), stride)
            left = micro.prepare(kernel, left, count, block_rows, estimate(lhs.shape[-1]))
        steps = [(kernel.size(depth), left.stride)]
        Product(kernel, block, left.memory, steps, packs.memory, sharers, light_flops).run(
            pieces.own(kernel, lambda panel: packs.at.offset([batch, panel])),
            [count],
            lambda row: left.start_of(row[0]),
            finish,
            prefetch if prefetches else None,
        )

    return Plan(name, launch, [batches, row_blocks], body, flops)
