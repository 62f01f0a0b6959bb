"""Recomputing a small map, such as the norm of one row, in each block's shared memory."""

from functools import partial

from torchkiln.common.gpus import MOST_BUFFERS
from torchkiln.dialect import Map
from torchkiln.dialect.scalar import Scalar, tensors_in
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.gpu.launch import GpuLaunch
from torchkiln.lowering.gpu.maps import grouped_formulas
from torchkiln.lowering.gpu.reductions import Reduction
from torchkiln.lowering.gpu.threads import barrier, thread_number
from torchkiln.lowering.gpu.vectors import Width
from torchkiln.lowering.kernels.control import loop
from torchkiln.lowering.kernels.formulas import Results
from torchkiln.lowering.kernels.kernel import Kernel
from torchkiln.lowering.kernels.rematerialization import maps_to_repeat

_MOST_ELEMENTS = 1 << 15  # That a map's formula is evaluated at.
_DEPTH = 2  # A norm, and then its rounding.
_MOST_RESULTS = 3  # Of a kernel that does this.


def _is_small(op: Map) -> bool:
    return product(op.shape) in range(_MOST_ELEMENTS + 1)


def repeatable_maps(launch: GpuLaunch, tensor: Tensor) -> list[Map]:
    """Returns the maps before `tensor` for which a block has shared memory and buffers."""
    fields = [getattr(launch.op, name) for name in launch.op.FIELDS]
    own = {x for x in fields if isinstance(x, Tensor)}
    own |= set(tensors_in(x for x in fields if isinstance(x, Scalar)))
    for depth in range(_DEPTH, 0, -1):
        maps = maps_to_repeat(launch, tensor, depth, _is_small)
        bytes = sum(x.count * x.dtype.bytes for op in maps for x in op.types)
        buffers = len(own) + sum(len(tensors_in(op.body)) - len(op.types) for op in maps)
        if (
            bytes in range(launch.gpu.most_private_bytes + 1)
            and buffers + _MOST_RESULTS <= MOST_BUFFERS
        ):
            return maps
    return []


def rematerialize(launch: GpuLaunch, tensor: Tensor) -> None:
    """Makes `launch.input` find `tensor` in shared memory. `launch.threads` must be set."""
    for op in repeatable_maps(launch, tensor):
        launch.note(op)
        formulas, along_reduction = grouped_formulas(op, launch)
        results = Results(op, formulas, [*map(launch.private, op.results)])
        if op.axes:
            reduction = Reduction(op, launch, formulas, results, Width(1), along_reduction)
            launch.preludes.append(reduction.emit_inline)
        else:
            launch.preludes.append(partial(_elementwise, op, results, launch.threads))
        launch.preludes.append(lambda _: barrier())


def _elementwise(op: Map, results: Results, threads: int, kernel: Kernel) -> None:
    for flat in loop(thread_number(), kernel.size(product(op.shape)), threads):
        results.store(kernel, [flat], None, {}, whole=True)
