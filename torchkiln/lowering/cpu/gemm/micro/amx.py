"""Intel's AMX, in int8 and bf16. One instruction multiplies 16 rows by 16 columns, over 16 words.

LLVM allocates the tile registers and configures them. Each always has its full shape, so the rows
past a block's last are read from scratch, multiplied, and dropped.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import scf

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.builder import intrinsic, parse_type, scalar_constant, value_of
from torchkiln.ir.index import Index, RuntimeIndex, index_product, index_value, to_integer, unravel
from torchkiln.ir.sizes import round_up
from torchkiln.lowering.cpu.gemm.encodings import Words
from torchkiln.lowering.cpu.gemm.micro.bf16 import Vdpbf16ps
from torchkiln.lowering.cpu.gemm.micro.dot_products import DotProduct
from torchkiln.lowering.cpu.gemm.micro.integers import Vnni
from torchkiln.lowering.cpu.gemm.micro.interface import MicroKernel
from torchkiln.lowering.cpu.gemm.register_tile import Panel, RegisterTile, TileShape
from torchkiln.lowering.cpu.gemm.schedule import Loops
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory

SIDE = 16
_WORD_BYTES = 4
_SHAPES = (
    TileShape(2 * SIDE, 2),
    TileShape(SIDE, 2),
)  # Four sums and four operands fill the eight.


def _call(name: str, sides: int, *operands: ir.Value) -> ir.Operation:
    """Calls an intrinsic, whose first operands give its tiles' rows and their bytes."""
    shape = [
        scalar_constant(x, parse_type("i16")) for x in (SIDE, *[SIDE * _WORD_BYTES] * (sides - 1))
    ]
    results = [] if name == "tilestored64" else [parse_type("!llvm.x86_amx")]
    return intrinsic(f"llvm.x86.{name}.internal", [*shape, *operands], *results)


def _rows_at(memory: Memory, word: Index, pitch: Index) -> list[ir.Value]:
    """Returns the address of a word, and the bytes from row to row."""
    start = value_of(
        "memref.extract_aligned_pointer_as_index", [memory.memref], parse_type("index")
    )
    address = to_integer(RuntimeIndex(start) + word * _WORD_BYTES)
    return [
        value_of("llvm.inttoptr", [address], parse_type("!llvm.ptr")),
        to_integer(pitch * _WORD_BYTES),
    ]


class _AmxTile(RegisterTile):
    IS_AMX = True
    SHORT_HEIGHTS = (16, 8, 4, 2, 1)

    def multiply(
        self, kernel: Kernel, source: Memory, rows: Sequence[Index], k_loops: Loops, panel: Panel
    ) -> Iterable[Scalar]:
        """Multiplies rows that are evenly spaced."""
        pitch = rows[1] - rows[0] if len(rows) > 1 else 0
        places = list(itertools.product(range(0, len(rows), SIDE), range(0, self.columns, SIDE)))
        *outer, (words, _) = k_loops
        counts, strides = zip(*outer, (words // SIDE, SIDE))
        zeros = [_call("tilezero", 2).result for _ in places]
        steps = scf.ForOp(*map(index_value, (0, index_product(counts), 1)), zeros)
        with ir.InsertionPoint(steps.body):
            step, sums = RuntimeIndex(steps.induction_variable), steps.inner_iter_args
            start = rows[0] + sum(map(operator.mul, unravel(step, counts), strides))
            weights = panel.offset + step * (SIDE * self.columns)
            lefts = {y: _rows_at(source, start + y * pitch, pitch) for y, _ in places}
            rights = {x: _rows_at(panel.memory, weights + x, self.columns) for _, x in places}
            left, right = (
                {at: _call("tileloadd64", 2, *x).result for at, x in side.items()}
                for side in (lefts, rights)
            )
            name = "tdpbf16ps" if self.dtype is F32 else "tdpbusd"
            scf.yield_(
                [
                    _call(name, 3, total, left[y], right[x]).result
                    for total, (y, x) in zip(sums, places)
                ]
            )
        stored = kernel.scratch(self.dtype, round_up(len(rows), SIDE) * self.columns)
        for total, (y, x) in zip(steps.results, places):
            _call("tilestored64", 2, *_rows_at(stored, y * self.columns + x, self.columns), total)
        return (stored.load(at) for at in range(0, len(rows) * self.columns, self.lanes))


class _Amx(DotProduct):
    multiple = SIDE

    def tiles(self, columns: int, parts: int = 1) -> list[RegisterTile]:
        return [self.tile(shape) for shape in _SHAPES]

    def tile(self, shape: TileShape) -> RegisterTile:
        return _AmxTile(*shape, SIDE, dtype=self.total, encoding=Words(self.per_word, SIDE))


class _AmxInt8(_Amx, Vnni):
    pass


class _AmxBf16(_Amx, Vdpbf16ps):
    pass


def amx_kernel(machine: Machine, given: DType) -> MicroKernel:
    return (_AmxBf16 if given.is_float else _AmxInt8)(machine, given)
