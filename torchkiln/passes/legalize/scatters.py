"""Copying a scatter's destination where something still reads the old values.

IREE would copy the destination itself, but it drops that copy when a later reader goes through a
reshape: it removes both copies in one sweep, on an analysis that the first removal has outdated.
"""

from torchkiln.analysis.views import behind_views, readers_through_views
from torchkiln.dialect import Map, Scatter, build
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor


def protect_scatters(*, maps_may_move: bool) -> Pass:
    """Returns the pass.

    Set `maps_may_move` where IREE compiles the maps, and may fuse one into a later op.
    """
    step = Pass("protect-scatters", "Copy what a scatter would overwrite too early")

    def is_read_later(stored: Tensor, op: Scatter) -> bool:
        if stored.block != op.origin.block:
            return True  # By the next turn of a loop, perhaps.
        return any(
            (reader != op.origin and op.origin.is_before_in_block(reader))
            or (maps_may_move and reader.name == Map.NAME)
            for reader in readers_through_views(stored)
        )

    @step.rewrite(Scatter)
    def copy_first(op: Scatter) -> Tensor | None:
        if 0 in op.updates.shape:
            return op.destination
        stored = behind_views(op.destination)
        if is_read_later(stored, op):
            return op.but(destination=build.copy(op.destination)).emit()
        operands = {"rows": op.rows, "updates": op.updates}
        copies = {name: build.copy(x) for name, x in operands.items() if behind_views(x) == stored}
        return op.but(**copies).emit() if copies else None

    return step
