"""The matmul of int8 rows by int4 weights, which are unpacked in registers.

A panel is two vectors of columns. A block of K takes four steps, in which a 32-bit lane is eight
weights of one column. Before each pair of blocks, one more step has both blocks' bf16 scales.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln.analysis.layout import Layout
from torchkiln.common.cpus import CACHE_LINE
from torchkiln.common.dtypes import F32, I32, U16
from torchkiln.dialect import BlockMatmul
from torchkiln.dialect.scalar import Scalar, number
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import Index, minimum
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import ceil_div, product
from torchkiln.lowering.cpu.gemm.gemv import rematerialize_row
from torchkiln.lowering.cpu.gemm.loops import Block, Pieces, points_of
from torchkiln.lowering.cpu.gemm.micro.dot_products import words_of
from torchkiln.lowering.cpu.gemm.micro.int4 import Int4Dot
from torchkiln.lowering.cpu.gemm.packing import Packing, pack_constant
from torchkiln.lowering.cpu.gemm.register_tile import AccumulatorBuffer, RegisterTile, TileShape
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.family import Family, estimated
from torchkiln.lowering.kernels.formulas import Epilogue
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.vectors import integer

_WIDTH, _STEPS = 2, 4
_VECTORS = _STEPS * _WIDTH + 1  # For a block.
_SPARE_REGISTERS = 8
_MOST_ROWS = 8
_BLOCK_TILES = (16, 4)


def _words(int4: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns the weights and their scales as `[steps, N]`."""
    words, blocks = np.ascontiguousarray(int4).view(np.int32), scales.shape[1]
    pairs = np.ascontiguousarray(np.pad(scales.view(U16.numpy), [(0, 0), (0, blocks % 2)]))
    return np.insert(words, range(0, blocks * _STEPS, 2 * _STEPS), pairs.view(np.int32), 1).T


@dataclass(frozen=True)
class Int4Schedule:
    tile: TileShape
    block_rows: int
    rematerializes_row: bool


@dataclass
class Int4Matmul(Family[Int4Schedule]):
    NAME = "int4_matmul"

    op: BlockMatmul
    launch: CpuLaunch

    def schedules(self) -> Iterator[Int4Schedule]:
        op, rows = self.op, product(self.op.type.shape[:-1])
        if array_of(op.rhs) is None or array_of(op.rhs_scales) is None or op.parts > _WIDTH:
            raise NoMatch("its weights are not constants")
        tallest = min((self.launch.machine.registers - _SPARE_REGISTERS) // _WIDTH, _MOST_ROWS)
        for height, tiles in itertools.product((tallest, tallest // 2), _BLOCK_TILES):
            block = min(tiles * height, rows) if isinstance(rows, int) else tiles * height
            yield Int4Schedule(TileShape(height, _WIDTH), block, rows == 1)

    def emit(self, schedule: Int4Schedule) -> Plan:
        op, launch, block_rows = self.op, self.launch, schedule.block_rows
        machine, rank, (*outer, columns) = launch.machine, op.type.rank, op.type.shape
        rows, lanes, blocks = product(outer), machine.lanes, estimated(op.rhs_scales.shape[1])
        packing = Packing(_WIDTH * lanes, op.parts)
        packed = pack_constant(packing, op.rhs, op.rhs_scales, matrix_of=_words)
        if schedule.rematerializes_row:
            rematerialize_row(launch, op.lhs)
        groups = [range(rank - 1), [rank - 1]]
        integers, scales, sums = (
            launch.input(x, Layout.contiguous(x.shape).__eq__).grouped(groups)
            for x in (op.lhs, op.lhs_scales, op.lhs_sums)
        )
        weights, epilogue = launch.input(packed), Epilogue(launch, op, groups)
        tile = RegisterTile(*schedule.tile, lanes)
        pieces = Pieces(launch, Block(tile, [block_rows]), blocks * op.BLOCK, packed.shape[0])

        def body(kernel: Kernel) -> None:
            vectors, first_row = kernel.vectors, kernel.place[0] * block_rows
            dot, packs, inputs = Int4Dot(machine, vectors), kernel[weights], kernel[integers]
            parked = AccumulatorBuffer(tile, kernel.scratch(F32, 2 * tile.rows * tile.columns))

            def products(start: Index, block: Index, own: Sequence[Index]) -> list[Scalar]:
                """Returns the integer sums over one block of K, by row and vector."""
                corrections = [kernel[sums].memory.element(row * blocks + block) for row in own]
                accs = [dot.start(x) for x in corrections for _ in range(_WIDTH)]
                for step in range(_STEPS):
                    loaded = [
                        packs.memory.load(start + (step * _WIDTH + v) * lanes) for v in (0, 1)
                    ]
                    for half in (0, 1):
                        int4 = vectors.evaluate([(x >> 4 * half) & 0x0F0F0F0F for x in loaded])
                        for i, row in enumerate(own):
                            at = (row * blocks + block) * (2 * _STEPS) + (half * _STEPS + step)
                            word = vectors.splat(words_of(inputs.memory).element(at))
                            for v, weight in enumerate(int4):
                                accs[i * _WIDTH + v] = dot.add(accs[i * _WIDTH + v], weight, word)
                return [dot.finish(x, corrections[i // _WIDTH]) for i, x in enumerate(accs)]

            def add_block(
                panel: Index, block: Index, own: Sequence[Index], olds: Sequence[Scalar]
            ) -> list[Scalar]:
                ahead = panel + block * (_VECTORS * lanes) + machine.prefetch_bytes // I32.bytes
                for at in range(0, _VECTORS * lanes, CACHE_LINE // I32.bytes):
                    packs.memory.prefetch(ahead + at, is_near=rows == 1)
                pair, step = panel + block // 2 * (2 * _VECTORS * lanes), _WIDTH * lanes
                found = products(pair + step + block % 2 * (_STEPS * step), block, own)
                shift = integer(16 - block % 2 * 16, I32)
                both = (packs.memory.load(pair + v * lanes) for v in range(_WIDTH))
                steps = vectors.evaluate([(x << shift & -65536).bitcast(F32) for x in both])
                sizes = [kernel[scales].memory.element(row * blocks + block) for row in own]
                return [
                    (total.to(F32) * steps[i % _WIDTH]).apply("fma", sizes[i // _WIDTH], old)
                    for i, (total, old) in enumerate(zip(found, olds))
                ]

            even = isinstance(rows, int) and rows % block_rows == 0
            count = block_rows if even else minimum(kernel.size(rows) - first_row, block_rows)
            for panel, start, tiles, _ in pieces.own(
                kernel, lambda panel: packs.at.offset([panel, 0, 0])
            ):
                for _, members in tile.cover(count, tiles):
                    own, slots = [first_row + row for row in members], range(len(members))
                    parked.save(slots, [number(0, F32)] * (len(own) * _WIDTH))
                    for block in loop(0, blocks):
                        # Two places take turns, or LLVM would keep one in registers and spill.
                        old, new = (
                            at % 2 * tile.rows if rows != 1 else 0 for at in (block, block + 1)
                        )
                        olds = [x for slot in slots for x in parked.row(old + slot)]
                        parked.save(
                            [new + slot for slot in slots], add_block(start, block, own, olds)
                        )
                    last = blocks % 2 * tile.rows if rows != 1 else 0
                    for slot in loop(0, len(own)):
                        finished = [([own[0] + slot], parked.row(last + slot))]
                        epilogue.store_each(
                            kernel, points_of(kernel, finished, panel, columns, op.parts)
                        )

        flops = 2 * op.type.count * op.parts * op.lhs.shape[-1]
        return Plan("matmul_int4", launch, [ceil_div(rows, block_rows)], body, flops)
