"""Dropping work whose result is unused, empty or already at hand."""

from torchkiln.dialect import Map, Op, build, scalar
from torchkiln.dialect.base import KINDS
from torchkiln.dialect.movement import View
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor
from torchkiln.ir.torch_ops import KEEP

PASS = Pass("prune", "Drop unused results of maps, and ops whose results are empty")


@PASS.rewrite(KEEP)
def release(_result: None, _held: Tensor) -> list[Tensor]:
    return []


@PASS.rewrite(*(kind for kind in KINDS.values() if not issubclass(kind, View)))
def empty(op: Op) -> list[Tensor] | None:
    if not op.types or any(0 not in type.shape for type in op.types):
        return None
    return [build.compute(type.shape, scalar.number(0, type.dtype)) for type in op.types]


@PASS.rewrite(Map, after=empty)
def unused_results(op: Map) -> list[Tensor | None] | None:
    used = [position for position, result in enumerate(op.results) if result.readers]
    if len(used) == len(op.types):
        return None
    body, types = (tuple(items[position] for position in used) for items in (op.body, op.types))
    news = dict(zip(used, op.but(body=body, types=types).emit_all()))
    return [news.get(position) for position in range(len(op.types))]
