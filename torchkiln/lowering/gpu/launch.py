"""Dispatching a kernel on a GPU, perhaps as one of several that write the same result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch_mlir import ir

from torchkiln.analysis.layout import destination
from torchkiln.common.dtypes import F16, F32, I8, DType
from torchkiln.common.errors import KilnError
from torchkiln.common.gpus import MOST_BUFFERS, Gpu
from torchkiln.dialect.compute import accumulator_dtype
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import Index, index_value, minimum
from torchkiln.ir.locations import at_line, source_line
from torchkiln.ir.ranges import range_of
from torchkiln.ir.rewrite import NoMatch
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.gpu.cooperative_matrices import CooperativeMatrices
from torchkiln.lowering.gpu.mma import Mma, Step
from torchkiln.lowering.gpu.simdgroups import Simdgroups
from torchkiln.lowering.gpu.simt import RegisterBlocks
from torchkiln.lowering.gpu.threads import SHARED, THREADS
from torchkiln.lowering.gpu.vectors import SCALARS, WIDEST, ThreadVectors
from torchkiln.lowering.gpu.widths import ThreadKernel
from torchkiln.lowering.kernels.control import if_below
from torchkiln.lowering.kernels.kernel import Kernel, Operand, workgroup_number
from torchkiln.lowering.kernels.launch import Launch, Plan

_MOST_LANES = 8  # Of a formula, which takes registers for each.

_Gpu = TypeVar("_Gpu", bound=Gpu)


class GpuLaunch(Launch[_Gpu]):
    threads = THREADS  # In a workgroup.
    only_if: Size = 1  # 0 skips the kernel.
    # Several kernels may write one result: each its own part, or each for other sizes.
    written_so_far: Plan | None = None
    is_last_writer = True

    @property
    def gpu(self) -> _Gpu:
        return self.hardware

    @property
    def vectors(self) -> ThreadVectors:
        return SCALARS

    def lanes_for(self, dtypes: Iterable[DType]) -> int:
        """Returns enough lanes for the narrowest of the types to fill one access."""
        return min(max(WIDEST // x.bytes for x in dtypes), _MOST_LANES, self.gpu.most_lanes)

    def arithmetic(self, step: Step) -> Mma:
        """Returns an MMA in f32 that adds other terms than products."""
        return RegisterBlocks(F32, step)

    def mma_for(self, left: Tensor, right: Tensor) -> Mma:
        if 0 in (*left.shape, *right.shape):
            raise NoMatch("an operand is empty")
        return self._mma(left.dtype, right.dtype)

    def _mma(self, left: DType, right: DType) -> Mma:
        gpu, wide = self.gpu, accumulator_dtype(left)
        if gpu.has_simdgroup_matrices and wide is F32:
            return Simdgroups()
        if gpu.cooperative_side and left is F16 and right in (F16, I8):
            return CooperativeMatrices(gpu.cooperative_side, gpu.subgroup)
        return RegisterBlocks(wide)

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
        return ThreadKernel(self.vectors, symbols, entry, self.aligned)

    def check_limits(self, name: str) -> None:
        if (count := len(self.buffers)) > MOST_BUFFERS:
            raise KilnError(
                f"the {name}{at_line(source_line(ir.Location.current))} uses {count} tensors, and "
                f"a GPU kernel takes {MOST_BUFFERS}. Do it in several steps."
            )

    @property
    def translation(self) -> str:
        shape = [self.threads, 1, 1]
        subgroup = f" subgroup_size = {self.gpu.subgroup}" if self.gpu.subgroup > 1 else ""
        return f"pipeline = #iree_codegen.no_pipeline workgroup_size = {shape}{subgroup}"

    def attributes(self) -> dict[str, Any]:
        # Otherwise ptxas may spill registers, to fit more workgroups at once.
        return {"nvvm.minctasm": ir.IntegerAttr.get(parse_type("i32"), 1)}

    def launch_grid(self, workgroups: Index) -> list[Index]:
        # IREE skips a grid that is zero along every axis. Any other empty one fails on CUDA.
        some, most = minimum(workgroups, 1), self.gpu.most_workgroups
        if most is None:
            return [workgroups, some, some]
        return [minimum(workgroups, most), (workgroups + (most - 1)) // most, some]

    def own_places(self, kernel: Kernel, places: Size) -> Iterator[Index]:
        most = self.gpu.most_workgroups
        if most is None or range_of(places).high <= most:
            self.run_preludes(kernel, SHARED)
            yield workgroup_number()
            return
        number = workgroup_number(1) * most + workgroup_number()
        for _ in if_below(number, kernel.size(places)):
            self.run_preludes(kernel, SHARED)
            yield number

    def bind(self, binding: ir.Value, element: str, count: Index) -> ir.Value:
        # IREE may pack tensors into one buffer. Its CUDA backend drops their offsets unless the
        # type has one, and its SPIR-V backend refuses that type if it can see that one is zero.
        start = value_of("util.optimization_barrier", [index_value(0)], parse_type("index"))
        type = parse_type(f"memref<?x{element}, strided<[1], offset: ?>>")
        return value_of("stream.binding.subspan", [binding, start, index_value(count)], type)
