"""A scatter writes over its destination, so nothing may read the old values afterwards.

IREE would copy the destination itself, but it drops that copy when a later reader goes through a
reshape: it removes both copies in one sweep, on an analysis that the first removal has outdated.
"""

from collections.abc import Iterator

from torch_mlir import ir

from torchkiln.dialect import Map, Scatter, build, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.movement import View
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor


def _behind_views(tensor: Tensor) -> Tensor:
    while view := producer(tensor, View):
        tensor = view.input
    return tensor


def _readers_through_views(tensor: Tensor) -> Iterator[ir.Operation]:
    for reader in tensor.readers:
        view = as_kind(reader, View)
        yield from _readers_through_views(view.result) if view else [reader]


def protect_destinations(*, maps_may_move: bool) -> Pass:
    """Where IREE compiles the maps, it may fuse one into a later op."""
    step = Pass("protect-destinations", "Copy a scatter's destination if it is read later")

    @step.rule(Scatter)
    def copy_if_read_later(op: Scatter) -> Tensor | None:
        for reader in _readers_through_views(_behind_views(op.destination)):
            is_later = reader != op.origin and op.origin.is_before_in_block(reader)
            if is_later or (maps_may_move and reader.name == Map.NAME):
                return op.but(destination=build.copy(op.destination)).emit()
        return None

    return step
