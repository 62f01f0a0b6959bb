"""8-bit products on the register tile. One step multiplies a 32-bit word of neighbouring inputs.

Every route sums in int32. None uses `pmaddubsw`, whose 16-bit sums saturate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import vector

from torchkiln.common.cpus import Machine
from torchkiln.common.dtypes import F32, I8, I16, I32, U8, DType
from torchkiln.dialect import Fused
from torchkiln.dialect.scalar import ACCUMULATOR, Scalar, number, read, select, substitute
from torchkiln.ir.builder import intrinsic, parse_type, value_of
from torchkiln.ir.constants import array_of, constant, derive
from torchkiln.ir.index import Index, index_value
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.packing import pack_array
from torchkiln.lowering.cpu.tiles import Tile
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.memory import Memory
from torchkiln.lowering.kernels.vectors import Mask, Vectors, both, integer, wrap

_Op = TypeVar("_Op", bound=Fused)
_INTRINSICS = {"vnni": "llvm.x86.avx512.vpdpbusd.512", "sdot": "llvm.aarch64.neon.sdot"}


def _bits(value: ir.Value, count: int, element: str) -> ir.Value:
    # MLIR rewrites a sign extension of a `vector.bitcast` as a zero extension.
    return value_of("llvm.bitcast", [value], parse_type(f"vector<{count}x{element}>"))


def _fenced(vectors: Vectors, total: Scalar) -> Scalar:
    """Otherwise LLVM regroups the sums of unrolled steps, and spills their products."""
    bits = vectors.value(total.bitcast(F32))
    return wrap(intrinsic("llvm.arithmetic.fence", [bits], bits.type).result, F32).bitcast(I32)


@dataclass(frozen=True)
class Words(Memory):
    """Narrow elements, read by the 32-bit word. Offsets are in words."""

    def element(self, offset: Index) -> Scalar:
        count = 4 // self.dtype.bytes
        type = parse_type(f"vector<{count}x{self.dtype.mlir}>")
        word = vector.load(type, self.memref, [index_value(offset * count)])
        return wrap(vector.extract(_bits(word, 1, "i32"), [], [0]), I32)


@dataclass(frozen=True)
class Dot:
    """How this machine multiplies 8-bit inputs of type `given` by int8 weights."""

    machine: Machine
    given: DType

    @staticmethod
    def of(machine: Machine, inputs: Tensor, weight: Tensor) -> Dot | None:
        if inputs.dtype not in (I8, U8):
            return None
        if (
            weight.dtype is not I8
            or array_of(weight) is None
            or 0 in (*inputs.shape, *weight.shape)
        ):
            raise NoMatch("its weight is not a constant of int8")
        return Dot(machine, inputs.dtype)

    @property
    def staged(self) -> DType:
        """The type that the instruction wants its inputs in."""
        return {"vnni": U8, "sdot": I8, None: I16}[self.machine.dot_product]

    @property
    def per_word(self) -> int:
        return 4 // self.staged.bytes

    @property
    def _shift(self) -> int:
        return 0 if self.staged in (self.given, I16) else 128 if self.staged is U8 else -128

    def words(self, count: int) -> int:
        return -(-count // self.per_word)

    def tile(self, columns: int) -> Tile:
        tile = Tile.choose(self.machine, columns)
        return replace(tile, step=self._step, dtype=I32, widens=False)

    def _step(self, vectors: Vectors, total: Scalar, element: Scalar, weight: Scalar) -> Scalar:
        count, sums = vectors.lanes * self.per_word, vectors.type(I32)
        inputs, weights = (
            _bits(vectors.value(element), count, self.staged.mlir),
            _bits(vectors.value(weight), count, "i8"),
        )
        if name := _INTRINSICS.get(self.machine.dot_product or ""):
            return wrap(intrinsic(name, [vectors.value(total), inputs, weights], sums).result, I32)
        # LLVM knows this as pmaddwd.
        pairs = Vectors(count)
        products = pairs.value(wrap(inputs, I16).to(I32) * wrap(weights, I8).to(I32))
        even, odd = (vector.shuffle(products, products, list(range(i, count, 2))) for i in (0, 1))
        return _fenced(vectors, total + (wrap(even, I32) + wrap(odd, I32)))

    def pack(self, weight: Tensor, columns: int, groups: int = 1) -> Tensor:
        """`[..., inputs, groups * outputs]` as `[groups, panels, words of depth, columns]`."""

        def as_words(array: np.ndarray) -> np.ndarray:
            inputs, outputs = array.shape[-2], array.shape[-1] // groups
            rows = array.reshape(-1, inputs, groups, outputs).transpose(2, 3, 0, 1)
            padded = np.pad(rows, [(0, 0)] * 3 + [(0, -inputs % self.per_word)])
            words = (
                np.ascontiguousarray(padded).view(f"i{self.per_word}").reshape(groups, outputs, -1)
            )
            return pack_array(words.swapaxes(1, 2), columns)

        return derive(("words", self.per_word, columns, groups), [weight], as_words)

    def corrected(self, op: _Op, weight: Tensor) -> _Op:
        """`op` with an epilogue that undoes the change of sign in `stage`."""
        array = array_of(weight)
        if not self._shift or array is None:
            return op
        excess = read(constant(self._shift * array.reshape(-1, array.shape[-1]).sum(0, np.int32)))
        return op.but(
            epilogue=substitute(
                [op.epilogue], lambda x: x - excess if x.op == ACCUMULATOR else None
            )[0]
        )

    def stage(
        self,
        source: Memory,
        start: Index,
        count: int,
        target: Memory,
        word: Index,
        present: Mask = None,
        fill: int = 0,
    ) -> None:
        """Copy `count` inputs into scratch. The last vector may run on past them."""
        wide = self._wide
        source, target = replace(source, vectors=wide), replace(target, vectors=wide)
        for at in loop(0, count, wide.lanes):
            value = source.load(start + at, both(wide.tail_mask(at, count), present))
            value = value if present is None else select(present, value, number(fill, self.given))
            target.store(word * self.per_word + at, self._as_staged(value))

    def stage_pixels(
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
        """As `stage`, for a line of adjacent pixels that have only a few channels each.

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
            target.store(word * self.per_word + at * pitch, self._as_staged(spread))

    @property
    def _wide(self) -> Vectors:
        return Vectors(self.machine.lanes * self.per_word, self.machine.masks)

    def _as_staged(self, value: Scalar) -> Scalar:
        return (value ^ 0x80).reinterpreted(self.staged) if self._shift else value.to(self.staged)

    def scratch_elements(self, words: int) -> int:
        return (words + self.machine.lanes) * self.per_word
