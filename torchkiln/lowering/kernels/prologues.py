"""The elementwise map before an op, computed as that op's kernel loads its input."""

from collections.abc import Sequence
from typing import Any

from torchkiln.analysis.axis_groups import axis_groups
from torchkiln.analysis.layout import Groups
from torchkiln.analysis.views import is_scattered_into
from torchkiln.dialect import Fused, Map, Op, Reshape, producer
from torchkiln.dialect.scalar import Scalar, tensors_in, walk
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.kernels.formulas import Formulas, Point
from torchkiln.lowering.kernels.kernel import Kernel, Operand
from torchkiln.lowering.kernels.launch import Launch

_LARGEST_FORMULA = 80
_MOST_TENSORS = 8


class Prologue:
    """Gives the values of `tensor`, with vectors along its last axis."""

    def __init__(self, launch: Launch[Any], tensor: Tensor, groups: Groups | None = None) -> None:
        """`groups` are the axes of `tensor` that the kernel sees as one."""
        found = map_behind(tensor, groups)
        assert found
        source, seen = found
        launch.note(source)
        launch.note(tuple(map(tuple, seen)))
        self._body, self._formulas = source.body, Formulas(launch, source.body, source.shape)
        self._formulas.groups = seen

    def load(self, kernel: Kernel, points: Sequence[Point]) -> list[Scalar]:
        values = self._formulas.evaluate_each(kernel, self._body, points)
        return [value for (value,) in values]

    def streams(self) -> list[Operand]:
        return self._formulas.streams()


def fusable_map(op: Op, tensor: Tensor, groups: Groups | None = None) -> tuple[Map, Groups] | None:
    """Returns what `map_behind` does, if that map can move into `op` and nothing else needs it."""
    found = map_behind(tensor, groups)
    if found is None or not _is_movable(source := found[0]):
        return None
    fields = (getattr(op, name) for name in op.FIELDS)
    others = [y for x in fields for y in (x if type(x) is tuple else [x]) if isinstance(y, Tensor)]
    uses = [*others, *tensors_in([op.epilogue] if isinstance(op, Fused) else [])].count(tensor)
    return found if (uses, len(tensor.readers), len(source.result.readers)) == (1, 1, 1) else None


def map_behind(tensor: Tensor, groups: Groups | None) -> tuple[Map, Groups] | None:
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
