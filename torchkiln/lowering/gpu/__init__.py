"""GPU kernels for the reductions that IREE's own pipelines fail on, or give a thread each."""

from functools import partial

from torch_mlir import ir

from torchkiln.ir.builder import parse_type, value_of
from torchkiln.ir.index import Index, index_value
from torchkiln.common.cpus import Machine
from torchkiln.dialect import Map
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.gpu import reductions
from torchkiln.lowering.kernels.launch import Library
from torchkiln.lowering.kernels.vectors import Scalars

_THREAD = Machine(lanes=1, registers=0, l2_bytes=0)


class _Library(Library):
    def bind(self, binding: ir.Value, element: str, count: Index) -> ir.Value:
        # IREE may pack tensors into one buffer. Its CUDA backend drops their offsets unless the
        # type has one, and its SPIR-V backend refuses that type if it can see that one is zero.
        start = value_of("util.optimization_barrier", [index_value(0)], parse_type("index"))
        type = parse_type(f"memref<?x{element}, strided<[1], offset: ?>>")
        return value_of("stream.binding.subspan", [binding, start, index_value(count)], type)


def kernels(subgroup: int) -> Pass:
    """`subgroup` is how many threads can shuffle values, or 1 if that is unknown."""
    settings = f"workgroup_size = [{reductions.THREADS}, 1, 1]"
    settings += f" subgroup_size = {subgroup}" if subgroup > 1 else ""
    library = _Library(_THREAD, Scalars(), f"#iree_codegen.no_pipeline {settings}")
    step = Pass("gpu-reduction-kernels", "Generate GPU kernels for reductions", backwards=True)
    step.rule(Map)(library.rule(partial(reductions.lower, subgroup)))
    return step
