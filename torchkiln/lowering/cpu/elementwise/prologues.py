"""Which prologues pay on a CPU, and loading through one."""

from collections.abc import Sequence

from torchkiln.analysis.layout import Groups, Layout, locate
from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect import Map, Op
from torchkiln.dialect.scalar import INDEX, LOOKUP, READ, Scalar, tensors_in, walk
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.kernels.formulas import Point
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.prologues import Prologue, fusable_map

_FUNCTION_CYCLES = 7
_TRIP_CYCLES = 12  # For a vector to be stored by one kernel and loaded by the next.


def load_each(
    kernel: Kernel, source: Operand | Prologue, points: Sequence[Point], dtype: DType = F32
) -> list[Scalar]:
    """Loads a vector at each point. An operand's last axis must be contiguous."""
    if isinstance(source, Prologue):
        return [value.to(F32) for value in source.load(kernel, points)]
    buffer = kernel[source]
    return [buffer.memory.load(buffer.at.offset(x.position), x.mask).to(dtype) for x in points]


def streams_of(source: Operand | Prologue) -> list[Operand]:
    """Returns the operands that are worth prefetching."""
    return source.streams() if isinstance(source, Prologue) else [source]


def prologue_pays(op: Op, tensor: Tensor, repeats: float, groups: Groups | None = None) -> bool:
    """Returns whether `op` can and should compute `tensor`, if it loads it `repeats` times."""
    found = fusable_map(op, tensor, groups)
    if found is None or tensor.dtype.widened is not F32:
        return False
    is_cheap = (repeats - 1) * _cycles(found[0]) <= _TRIP_CYCLES
    return is_cheap and _loads_whole_vectors(found[0], found[1][-1])


def _cycles(op: Map) -> float:
    floats = [x for x in walk(op.body) if x.operands and x.dtype.is_float]
    return sum(_FUNCTION_CYCLES if x.op.startswith("math.") else 0.5 for x in floats)


def _loads_whole_vectors(op: Map, axes: Sequence[int]) -> bool:
    def is_even(layout: Layout) -> bool:
        return layout.broadcast(op.shape).grouped([axes]).stride(0) in (0, 1)

    def varies(index: Scalar) -> bool:
        return any(
            (x.op == INDEX and x.detail + len(op.shape) in axes)
            or (x.op == READ and x.detail.shape[-1:] not in ((), (1,)))
            for x in walk([index])
        )

    def is_contiguous(lookup: Scalar) -> bool:
        *outer, last = lookup.operands or [lookup]
        counts_up = last.op == INDEX and len(axes) == 1 and locate(lookup.detail)[1].stride(-1) == 1
        return not any(map(varies, outer)) and (counts_up or not varies(last))

    lookups = [node for node in walk(op.body) if node.op == LOOKUP]
    reads = [locate(tensor)[1] for tensor in tensors_in(op.body, READ)]
    return bool(axes) and all(map(is_even, reads)) and all(map(is_contiguous, lookups))
