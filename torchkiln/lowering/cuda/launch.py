"""Dispatching a CUDA kernel, perhaps as one of several that write the same result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln.analysis.layout import destination
from torchkiln.common.gpus import TensorCoreGpu
from torchkiln.ir.index import Index
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.cuda.vectors import SCALARS, ThreadBuffer, Width, vectors_of
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.threads import thread_number
from torchkiln.lowering.kernels.control import either, if_below, loop
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Buffer
from torchkiln.lowering.kernels.vectors import Vectors


class _ThreadKernel(Kernel):
    def __getitem__(self, operand: Operand) -> Buffer:
        memory = replace(self.memories[operand.binding], vectors=self.vectors)
        return ThreadBuffer(memory, self.addressing(operand.layout))


def with_vectors(kernel: Kernel, vectors: Vectors) -> Kernel:
    other = copy.copy(kernel)
    other.vectors = vectors
    return other


def at_width(kernel: Kernel, width: Width, body: Callable[[Kernel], None]) -> None:
    """Build `body` for vectors, and where that rests on dynamic sizes, for scalars too."""

    def build(version: Kernel) -> Sequence[ir.Value]:
        body(version)
        return ()

    wide = with_vectors(kernel, vectors_of(width.lanes, width.doubts))
    if width.doubts:
        either(width.holds(kernel.size), lambda: build(wide), lambda: build(kernel))
    else:
        body(wide)


def own_vectors(kernel: Kernel, threads: int, width: Width, count: Size) -> Iterator[Index]:
    """This thread's share of `count` elements: one vector, or as many scalars."""
    each, lanes = threads * width.lanes, kernel.vectors.lanes
    for first in loop(0, each, threads * lanes):
        flat = kernel.place[0] * each + first + thread_number() * lanes
        for _ in if_below(flat, kernel.size(count)):
            yield flat


class CudaLaunch(GpuLaunch[TensorCoreGpu]):
    only_if: Size = 1  # 0 skips the kernel.
    # Several kernels may write one result: each its own part, or each for other sizes.
    written_so_far: Plan | None = None
    is_last_writer = True

    @property
    def vectors(self) -> Vectors:
        return SCALARS

    def output(self, result: Tensor) -> Operand:
        end, layout = destination(result, lanes=1)
        return self._operand(self.writing(end.type, end).binding, result.dtype, layout)

    def writing(self, type: TensorType, result: Tensor) -> Operand:
        replacing = result if self.is_last_writer else None
        if self.written_so_far is None:
            return self.temporary(type, replacing)
        return self.updating(self.written_so_far, replacing)

    def workgroups(self, places: Size) -> Size:
        return places * self.only_if

    def new_kernel(self, symbols: dict[str, Index], entry: ir.Block) -> Kernel:
        return _ThreadKernel(self.vectors, symbols, entry, self.aligned)
