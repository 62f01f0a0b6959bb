"""What the micro-kernels for 8 and 16 bits share. A step multiplies a word of neighbours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np
from torch_mlir.dialects import vector

from torchkiln.analysis.layout import Layout
from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import I16, I32, U8, DType
from torchkiln.dialect import Conv, Matmul
from torchkiln.dialect.scalar import Scalar, accumulator, number, select
from torchkiln.ir.builder import parse_type
from torchkiln.ir.constants import array_of
from torchkiln.ir.index import Index, index_value
from torchkiln.ir.sizes import Size, ceil_div, round_up
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.conv.patches import Patch, PatchSource
from torchkiln.lowering.cpu.gemm.encodings import Words
from torchkiln.lowering.cpu.gemm.micro import instructions
from torchkiln.lowering.cpu.gemm.micro.interface import FusedOp, Rows
from torchkiln.lowering.cpu.gemm.register_tile import RegisterTile, TileShape
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import Mask, Vectors, both, held_as, integer, wrap
from torchkiln.passes.quantize.weight_rows import column_values, with_accumulators

_FEW_CHANNELS = 4


@dataclass(frozen=True)
class _WordMemory(Memory):
    """Narrow elements, read by the word. Offsets are in words."""

    word: DType = I32

    @property
    def unit_bytes(self) -> int:
        return self.word.bytes

    def element(self, offset: Index) -> Scalar:
        count = self.word.bytes // self.dtype.bytes
        type = parse_type(f"vector<{count}x{held_as(self.dtype)}>")
        loaded = vector.load(type, self.memref, [index_value(offset * count)])
        return wrap(
            vector.extract(instructions.bits(loaded, 1, self.word.mlir), [], [0]), self.word
        )

    def load(self, offset: Index, mask: Mask = None) -> Scalar:
        assert mask is None
        count, lanes = self.word.bytes // self.dtype.bytes, self.vectors.lanes
        type = parse_type(f"vector<{count * lanes}x{held_as(self.dtype)}>")
        loaded = vector.load(type, self.memref, [index_value(offset * count)])
        return wrap(instructions.bits(loaded, lanes, self.word.mlir), self.word)

    def prefetch(self, offset: Index, *, is_near: bool = False) -> None:
        super().prefetch(offset * (self.word.bytes // self.dtype.bytes), is_near=is_near)


def words_of(memory: Memory, word: DType = I32) -> Memory:
    return _WordMemory(memory.memref, memory.dtype, memory.vectors, word)


@dataclass
class DotProduct(ABC):
    """Multiplies narrow inputs of type `given` by constant weights of that width."""

    held: ClassVar[DType]  # The type that the instruction wants its inputs in.
    word: ClassVar[DType] = I32
    total: ClassVar[DType] = I32
    spare: ClassVar[int] = 0
    multiple: ClassVar[int] = 1  # Of the words in a row, and of the rows that a step may read.

    machine: Machine
    given: DType
    suffix = "_int8"

    @abstractmethod
    def _step(self, vectors: Vectors, total: Scalar, inputs: Scalar, weights: Scalar) -> Scalar: ...

    @property
    def per_word(self) -> int:
        return self.word.bytes // self.held.bytes

    @property
    def _shift(self) -> int:
        return 0 if self.held in (self.given, I16) else 128 if self.held is U8 else -128

    def words(self, count: int) -> int:
        return round_up(ceil_div(count, self.per_word), self.multiple)

    def tiles(self, columns: int, parts: int = 1) -> list[RegisterTile]:
        ranked = RegisterTile.ranked(self.machine, columns, parts=parts, spare=self.spare)
        return [self.tile(plain.shape) for plain in ranked]

    def tile(self, shape: TileShape) -> RegisterTile:
        return RegisterTile(
            *shape, self.machine.lanes, self._step, self.total, Words(self.per_word)
        )

    def left_operand(self, op: Matmul) -> Tensor:
        return op.lhs

    def reads(self, layout: Layout) -> bool:
        return layout.stride(-1) == 1

    def most_rows(self, steps: int) -> float:
        return self.machine.l2_bytes // 8 // steps

    def reads_in_place(self, rows: Tensor) -> int | None:
        return self.per_word if self._needs_no_copy(rows.shape[-1]) else None

    def _needs_no_copy(self, k_size: Size) -> bool:
        is_plain = self.held is self.given and self.word is I32 and self.multiple == 1
        return is_plain and k_size % self.per_word == 0

    def prepare(self, kernel: Kernel, rows: Rows, count: Index, most: int, k_size: int) -> Rows:
        if rows.are_whole_words and self._needs_no_copy(k_size):
            return Rows(words_of(rows.memory), lambda row: rows.start_of(row) // self.per_word, 1)
        steps = self.words(k_size)
        block = self.scratch(kernel, (most + self.multiple - 1) * steps)
        for row in loop(0, count):
            self.copy(rows.memory, rows.start_of(row), k_size, block, row * steps)
        return Rows(block, lambda row: row * steps, 1)

    def patch(self, op: Conv, window: Sequence[int], block: Sequence[int]) -> Patch:
        return _WordPatch(op, window, block, self)

    def corrected(self, op: FusedOp, weight: Tensor) -> FusedOp:
        """Returns `op` with an epilogue that undoes the change of sign in `copy`."""
        array = array_of(weight)
        if not self._shift or array is None:
            return op
        sums = self._shift * array.reshape(-1, array.shape[-1]).sum(0, np.int32)
        excess = column_values(op, sums)
        return op.but(
            epilogue=with_accumulators(op.epilogue, lambda i: accumulator(I32, i) - excess(i))
        )

    def copy(
        self,
        source: Memory,
        start: Index,
        count: int,
        target: Memory,
        word: Index,
        present: Mask = None,
        fill: int = 0,
    ) -> None:
        """Copies `count` inputs into scratch. The last vector may run on past them."""
        wide = self._wide
        source, target = replace(source, vectors=wide), replace(target, vectors=wide)
        for at in loop(0, count, wide.lanes):
            value = source.load(start + at, both(wide.tail_mask(at, count), present))
            value = value if present is None else select(present, value, number(fill, self.given))
            target.store(word * self.per_word + at, self._as_held(value))

    def copy_pixels(
        self,
        source: Memory,
        start: Index,
        columns: tuple[Index, Index, Index],
        channels: int,
        target: Memory,
        word: Index,
        present: Scalar,
        fill: int,
    ) -> None:
        """Does what `copy` does, for a line of adjacent pixels that have only a few channels each.

        `columns` is the first pixel, perhaps in the padding, their count, and the line's length.
        """
        wide, pitch = self._wide, self.words(channels) * self.per_word
        source, target = replace(source, vectors=wide), replace(target, vectors=wide)
        first, count, length = columns
        # What fills up a word meets weights of zero.
        picks = [lane // pitch * channels + lane % pitch for lane in range(wide.lanes)]
        for at in loop(0, count, wide.lanes // pitch):
            offset = (first + at) * channels
            mask = (lanes := wide.counting(integer(offset))) >= 0
            mask = wide.now(mask & (lanes < integer(length * channels)) & present)
            value = select(mask, source.load(start + offset, mask), number(fill, self.given))
            spread = wide.shuffle(value, value, picks)
            target.store(word * self.per_word + at * pitch, self._as_held(spread))

    @property
    def _wide(self) -> Vectors:
        return Vectors(self.machine.lanes * self.per_word, self.machine.masks)

    def _as_held(self, value: Scalar) -> Scalar:
        return (value ^ 0x80).reinterpreted(self.held) if self._shift else value.to(self.held)

    def scratch(self, kernel: Kernel, words: int) -> Memory:
        return words_of(
            kernel.scratch(self.held, (words + self.machine.lanes) * self.per_word), self.word
        )


class _WordPatch(Patch):
    def __init__(
        self, op: Conv, window: Sequence[int], block: Sequence[int], dot: DotProduct
    ) -> None:
        steps = dot.words(cast(int, op.weight.shape[-2]))
        super().__init__(op, window, block, steps, dot.machine.lanes)
        self._dot = dot
        self.size += (dot.multiple - 1) * op.stride[-1] * steps

    def _filled(self, source: PatchSource) -> Memory:
        dot, memory, fill = self._dot, source.image.memory, self.op.fill
        patch = dot.scratch(source.kernel, self.size)
        (*outer, width), channels, words = self.extents, self.channels, self.strides[-1]
        # A float past the last channel might be a NaN, which a weight of zero would not hide.
        is_few = channels <= _FEW_CHANNELS and not dot.given.is_float
        if is_few and source.image.at.layout.stride(-2) == channels:
            columns = (source.origin[-1], width, source.width)
            for line, position, present in source.each(outer):
                start, word = source.offset([*position, 0]), line * width * words
                dot.copy_pixels(memory, start, columns, channels, patch, word, present, fill)
        else:
            for pixel, position, present in source.each(self.extents):
                start = source.offset(position)
                dot.copy(memory, start, channels, patch, pixel * words, present, fill)
        return patch
