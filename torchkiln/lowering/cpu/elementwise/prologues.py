"""The elementwise map before a convolution or matmul, computed as that kernel loads its input."""

from collections.abc import Sequence

from torchkiln.analysis.axis_groups import axis_groups
from torchkiln.analysis.layout import Groups, Layout, locate
from torchkiln.analysis.views import is_scattered_into
from torchkiln.common.dtypes import F32, DType
from torchkiln.dialect import Fused, Map, Op, Reshape, producer
from torchkiln.dialect.scalar import INDEX, LOOKUP, READ, Scalar, tensors_in, walk
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.cpu.launch import CpuLaunch
from torchkiln.lowering.kernels.formulas import Formulas, Point
from torchkiln.lowering.kernels.kernel import Kernel, Operand

_LARGEST_FORMULA = 80
_MOST_TENSORS = 8
_FUNCTION_CYCLES = 7
_TRIP_CYCLES = 12  # For a vector to be stored by one kernel and loaded by the next.


class Prologue:
    """Gives the values of `tensor`, with vectors along its last axis."""

    def __init__(self, launch: CpuLaunch, tensor: Tensor, groups: Groups | None = None) -> None:
        """`groups` are the axes of `tensor` that the kernel sees as one."""
        found = _map_behind(tensor, groups)
        assert found
        source, seen = found
        launch.note(source)
        launch.note(tuple(map(tuple, seen)))
        self._body, self._formulas = source.body, Formulas(launch, source.body, source.shape)
        self._formulas.groups = seen

    def load(self, kernel: Kernel, points: Sequence[Point]) -> list[Scalar]:
        values = self._formulas.evaluate_each(kernel, self._body, points)
        return [value.to(F32) for (value,) in values]

    def streams(self) -> list[Operand]:
        return self._formulas.streams()


def load_each(
    kernel: Kernel, source: Operand | Prologue, points: Sequence[Point], dtype: DType = F32
) -> list[Scalar]:
    """Loads a vector at each point. An operand's last axis must be contiguous."""
    if isinstance(source, Prologue):
        return source.load(kernel, points)
    buffer = kernel[source]
    return [buffer.memory.load(buffer.at.offset(x.position), x.mask).to(dtype) for x in points]


def streams_of(source: Operand | Prologue) -> list[Operand]:
    """Returns the operands that are worth prefetching."""
    return source.streams() if isinstance(source, Prologue) else [source]


def prologue_pays(op: Op, tensor: Tensor, repeats: float, groups: Groups | None = None) -> bool:
    """Returns whether `op` can and should compute `tensor`, if it loads it `repeats` times."""
    found = _map_behind(tensor, groups)
    if found is None or not _is_movable(source := found[0]) or tensor.dtype.widened is not F32:
        return False
    others = [x for name in op.FIELDS if isinstance(x := getattr(op, name), Tensor)]
    uses = [*others, *tensors_in([op.epilogue] if isinstance(op, Fused) else [])].count(tensor)
    is_alone = (uses, len(tensor.readers), len(source.result.readers)) == (1, 1, 1)
    is_cheap = (repeats - 1) * _cycles(source) <= _TRIP_CYCLES
    return is_alone and is_cheap and _loads_whole_vectors(source, found[1][-1])


def _map_behind(tensor: Tensor, groups: Groups | None) -> tuple[Map, Groups] | None:
    """Returns the map that makes `tensor`, and the groups in terms of that map's axes."""
    view = producer(tensor, Reshape)
    source = producer(view.input if view else tensor, Map)
    if source is None or (axes := _axes_behind(tensor, source)) is None:
        return None
    return source, [
        [a for axis in group for a in axes[axis]] for group in groups
    ] if groups else axes


def _is_movable(op: Map) -> bool:
    tensors = tensors_in(op.body)
    is_small = len(tensors) <= _MOST_TENSORS and len(list(walk(op.body))) <= _LARGEST_FORMULA
    is_plain = not (op.axes or op.stored or len(op.types) > 1 or 0 in op.shape)
    return is_small and is_plain and not any(map(is_scattered_into, tensors))


def _axes_behind(tensor: Tensor, source: Map) -> list[list[int]] | None:
    """Returns, for each axis of `tensor`, the axes of the map that it merges."""
    pairs = axis_groups(source.shape, tensor.shape)
    if pairs is None or any(len(news) > 1 for _, news in pairs):
        return None
    joined = {news[0]: olds for olds, news in pairs}
    return [joined.get(axis, []) for axis in range(tensor.rank)]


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
