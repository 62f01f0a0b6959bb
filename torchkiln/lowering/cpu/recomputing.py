"""A small map, computed by each workgroup of the kernel that reads it, in place of a dispatch."""

from collections.abc import Callable

from torchkiln.analysis.layout import Layout, locate
from torchkiln.analysis.views import is_scattered_into, readers_through_views
from torchkiln.dialect import Map, producer
from torchkiln.dialect.scalar import tensors_in
from torchkiln.ir.sizes import static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu import maps
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.formulas import Formulas
from torchkiln.lowering.kernels.kernel import Operand

_MOST_ELEMENTS = 8192
_MOST_WORK = 1 << 17
_MOST_TENSORS = 8


def _is_worth_repeating(op: Map, launch: CpuLaunch) -> bool:
    if static(op.shape) is None or 0 in op.shape or op.stored or len(op.types) > 1:
        return False
    tensors = tensors_in(op.body)
    return (
        launch.estimate(op.type.count) <= _MOST_ELEMENTS
        and launch.estimate(op.work) <= _MOST_WORK
        and len(tensors) <= _MOST_TENSORS
        and not any(map(is_scattered_into, tensors))
        and all(reader.name == launch.op.NAME for reader in readers_through_views(op.result))
    )


def recomputed_input(
    launch: CpuLaunch, tensor: Tensor, accepts: Callable[[Layout], bool] = lambda layout: True
) -> Operand:
    """As `launch.input`, but from scratch if a small map makes `tensor`."""
    stored, layout = locate(tensor)
    op = producer(stored, Map)
    if op is None or not accepts(layout) or not _is_worth_repeating(op, launch):
        return launch.input(tensor, accepts)
    launch.note(op := maps.with_decays(op))
    whole = launch.private(stored.type)
    kernel = maps.MapKernel(op, launch, Formulas(launch, op.body, op.shape), [whole])
    launch.preludes.append(kernel.compute_all)
    launch.note(layout)
    return Operand(whole.binding, whole.dtype, layout)
