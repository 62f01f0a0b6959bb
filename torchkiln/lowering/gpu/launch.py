"""Dispatching a kernel on a GPU."""

from __future__ import annotations

from typing import Any, TypeVar

from torch_mlir import ir

from torchkiln.common.errors import KilnError
from torchkiln.common.gpus import MOST_BUFFERS, Gpu
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import Index, index_value, minimum
from torchkiln.ir.locations import at_line, source_line
from torchkiln.lowering.gpu.threads import THREADS
from torchkiln.lowering.kernels.launch import Launch
from torchkiln.lowering.kernels.vectors import Scalars, Vectors

_Gpu = TypeVar("_Gpu", bound=Gpu)


class GpuLaunch(Launch[_Gpu]):
    threads = THREADS  # In a workgroup.

    @property
    def gpu(self) -> _Gpu:
        return self.hardware

    @property
    def vectors(self) -> Vectors:
        return Scalars()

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
        return [workgroups, *[minimum(workgroups, 1)] * 2]

    def bind(self, binding: ir.Value, element: str, count: Index) -> ir.Value:
        # IREE may pack tensors into one buffer. Its CUDA backend drops their offsets unless the
        # type has one, and its SPIR-V backend refuses that type if it can see that one is zero.
        start = value_of("util.optimization_barrier", [index_value(0)], parse_type("index"))
        type = parse_type(f"memref<?x{element}, strided<[1], offset: ?>>")
        return value_of("stream.binding.subspan", [binding, start, index_value(count)], type)
