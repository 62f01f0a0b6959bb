"""GPU kernels for what IREE refuses, miscompiles or runs serially."""

from functools import partial
from typing import Any

from torch_mlir import ir

from torchkiln.common.cpus import Machine
from torchkiln.dialect import Map, Scatter
from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import Index, index_value
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.gpu import maps, scatter
from torchkiln.lowering.gpu.threads import THREADS
from torchkiln.lowering.kernels.launch import Library
from torchkiln.lowering.kernels.vectors import Scalars

_THREAD = Machine(lanes=1, registers=0, l2_bytes=0)


class _Library(Library):
    balances = False

    def attributes(self) -> dict[str, Any]:
        # Otherwise ptxas may spill registers, to fit more workgroups at once.
        return {"nvvm.minctasm": ir.IntegerAttr.get(parse_type("i32"), 1)}

    def bind(self, binding: ir.Value, element: str, count: Index) -> ir.Value:
        # IREE may pack tensors into one buffer. Its CUDA backend drops their offsets unless the
        # type has one, and its SPIR-V backend refuses that type if it can see that one is zero.
        start = value_of("util.optimization_barrier", [index_value(0)], parse_type("index"))
        type = parse_type(f"memref<?x{element}, strided<[1], offset: ?>>")
        return value_of("stream.binding.subspan", [binding, start, index_value(count)], type)


def kernels(subgroup: int) -> Pass:
    """`subgroup` is how many threads can shuffle values, or 1 if that is unknown."""
    settings = f"workgroup_size = [{THREADS}, 1, 1]"
    settings += f" subgroup_size = {subgroup}" if subgroup > 1 else ""
    library = _Library(_THREAD, Scalars(), f"#iree_codegen.no_pipeline {settings}")
    step = Pass(
        "gpu-map-kernels",
        "Generate GPU kernels for reductions, lookups and scatters",
        backwards=True,
    )
    step.rule(Map)(library.rule(partial(maps.lower, subgroup)))
    step.rule(Scatter)(library.rule(scatter.lower))
    return step
