"""Building a kernel's body for vectors where the sizes allow them, and for scalars where not."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from torch_mlir import ir

from torchkiln.dialect.numbers import size_formula
from torchkiln.dialect.scalar import Scalar
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size, symbol
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.gpu.vectors import ThreadBuffer, ThreadVectors, Width
from torchkiln.lowering.kernels.control import either, if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.memory import Buffer
from torchkiln.lowering.kernels.vectors import Vectors, integer


class ThreadKernel(Kernel):
    def size_as_number(self, size: Size) -> Scalar:
        """Computes a size in 64 bits, since an index may have only 32."""
        known = lambda name: integer(self.size(symbol(name)))  # noqa: E731
        return self.vectors.now(size_formula(size, known))

    def __getitem__(self, operand: Operand) -> Buffer:
        memory = replace(self.memories[operand.binding], vectors=self.vectors)
        return ThreadBuffer(memory, self.addressing(operand.layout))


def _with_vectors(kernel: Kernel, vectors: Vectors) -> Kernel:
    other = copy.copy(kernel)
    other.vectors = vectors
    return other


def at_width(kernel: Kernel, width: Width, body: Callable[[Kernel], None]) -> None:
    """Builds `body` for vectors, and where that rests on dynamic sizes, for scalars too."""

    def build(version: Kernel) -> Sequence[ir.Value]:
        body(version)
        return ()

    wide = _with_vectors(
        kernel, cast(ThreadVectors, kernel.vectors).with_lanes(width.lanes, width.doubts)
    )
    if width.doubts:
        either(width.holds(kernel.size), lambda: build(wide), lambda: build(kernel))
    else:
        body(wide)


def own_vectors(kernel: Kernel, threads: int, width: Width, count: Size) -> Iterator[Index]:
    """Yields this thread's share of `count` elements: one vector, or as many scalars."""
    each, lanes = threads * width.lanes, kernel.vectors.lanes
    for first in loop(0, each, threads * lanes):
        flat = kernel.place[0] * each + first + thread_number() * lanes
        for _ in if_below(flat, kernel.size(count)):
            yield flat
