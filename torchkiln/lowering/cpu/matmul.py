"""Matmul, with the right-hand side packed into panels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchkiln.common.cpus import CACHE_LINE, Machine
from torchkiln.common.dtypes import F32
from torchkiln.dialect import Fused, Matmul, build
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.sizes import Size, ceil_div, product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.cpu.micro import micro_kernel_for
from torchkiln.lowering.cpu.micro.interface import MicroKernel, Rows
from torchkiln.lowering.cpu.packing import share_with_lookups
from torchkiln.lowering.cpu.panels import Product, spread, vectors_of
from torchkiln.lowering.cpu.tiles import Tile
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Epilogue
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan

_MOST_BLOCK_ROWS = 288
_LEAST_BLOCK_ROWS = 24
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


def _block_rows(launch: CpuLaunch, tile: Tile, rows: Size, depth: Size, others: int) -> int:
    """How many share a pass over the weights. The rest of the grid has `others` places."""
    limit = _most_block_rows(launch.machine, tile, launch.estimate(depth))
    count = launch.estimate(rows)
    count = count if isinstance(rows, int) else max(count, _LEAST_DYNAMIC_ROWS)
    for_workers = min(-(-launch.machine.workgroups // 2 // others), count // _LEAST_BLOCK_ROWS)
    blocks = max(-(-count // limit), for_workers, 1)

    def pairs_up(blocks: int) -> bool:
        return blocks * others % 2 == 0

    blocks += blocks > 1 and not pairs_up(blocks)
    for even in range(blocks, 2 * blocks) if isinstance(rows, int) else ():
        if count % even == 0 and (pairs_up(even) or even == blocks):
            return count // even
    return tile.count(-(-count // blocks) if blocks > 1 else limit) * tile.rows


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
    block_rows = _block_rows(launch, tile, rows, depth, estimate(batches * panels))
    block_rows = int(min(block_rows, micro.most_rows(estimate(depth))))
    row_blocks, typical_rows = ceil_div(rows, block_rows), min(block_rows, estimate(rows))
    # Prefetching too fast costs less than too slowly, so allow for fewer rows than the example's.
    sharing_rows = typical_rows if isinstance(rows, int) else -(-typical_rows // 2)
    block_panels = spread(
        launch.machine,
        estimate(panels),
        estimate(batches * row_blocks),
        2 * typical_rows * estimate(depth) * tile.columns,
    )
    flops = 2 * op.type.count * parts * lhs.shape[-1]
    light_flops = estimate(flops) if epilogue.is_light else 0
    leaves_cache = estimate(op.type.count) * op.type.dtype.bytes > 2 * launch.machine.l2_bytes

    def body(kernel: Kernel) -> None:
        batch, row_block, panel_block = kernel.place
        first_row, matrix, packs = row_block * block_rows, kernel[source], kernel[weights]
        even = isinstance(rows, int) and rows % block_rows == 0
        count = block_rows if even else minimum(kernel.size(rows) - first_row, block_rows)

        def each_panel() -> Iterator[tuple[Index, Index]]:
            first = panel_block * block_panels
            for panel in loop(first, minimum(first + block_panels, kernel.size(panels))):
                yield panel, packs.at.offset([batch, panel])

        def finish(panel: Index, row: Index, sums: Sequence[Scalar]) -> None:
            for column, totals, mask in vectors_of(kernel, sums, panel, columns, parts):
                epilogue.store(kernel, [batch, first_row + row, column], totals, mask)

        def prefetch(panel: Index, row: Index) -> None:
            width = tile.columns // parts
            for stream in epilogue.streams():
                for at in range(0, width, CACHE_LINE // stream.dtype.bytes):
                    kernel[stream].prefetch([batch, first_row + row, panel * width + at])

        stride = kernel.size(source.layout.stride(-1) or 0)
        given = Rows(matrix.memory, lambda i: matrix.at.offset([batch, first_row + i, 0]), stride)
        block = micro.prepare(kernel, given, count, block_rows, estimate(lhs.shape[-1]))
        steps = [(kernel.size(depth), block.stride)]
        Product(
            kernel, tile, block.memory, steps, packs.memory, block_rows, sharing_rows, light_flops
        ).run(each_panel(), count, block.start_of, finish, prefetch if leaves_cache else None)

    return Plan(name, launch, [batches, row_blocks, ceil_div(panels, block_panels)], body, flops)
