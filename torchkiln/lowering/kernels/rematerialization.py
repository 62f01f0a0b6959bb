"""Rematerialization: each workgroup of a kernel recomputes a small map, to save its dispatch."""

from collections.abc import Callable
from typing import Any

from torchkiln.analysis.layout import locate
from torchkiln.analysis.views import is_scattered_into, readers_through_views
from torchkiln.dialect import Map, producer
from torchkiln.dialect.scalar import tensors_in
from torchkiln.ir.sizes import static
from torchkiln.ir.tensor import Tensor
from torchkiln.lowering.kernels.launch import Launch

_MOST_TENSORS = 8


def _may_repeat(op: Map, reader_kind: str) -> bool:
    if static(op.shape) is None or 0 in op.shape or op.stored:
        return False
    tensors = tensors_in(op.body)
    readers = (reader for result in op.results for reader in readers_through_views(result))
    return (
        len(tensors) <= _MOST_TENSORS
        and not any(map(is_scattered_into, tensors))
        and all(reader.name == reader_kind for reader in readers)
    )


def maps_to_repeat(
    launch: Launch[Any], tensor: Tensor, depth: int, is_small: Callable[[Map], bool]
) -> list[Map]:
    """Returns the map that makes `tensor` and up to `depth` in a row before it, in their order."""
    found: dict[Tensor, Map] = {}

    def visit(tensor: Tensor, reader_kind: str, depth: int) -> None:
        stored = locate(tensor)[0]
        op = producer(stored, Map)
        if op is None or launch.is_private(stored) or op.results[0] in found:
            return
        if _may_repeat(op, reader_kind) and is_small(op):
            for earlier in tensors_in(op.body) if depth > 1 else ():
                if len(locate(earlier)[0].readers) == 1:
                    visit(earlier, Map.NAME, depth - 1)
            found[op.results[0]] = op

    visit(tensor, launch.op.NAME, depth)
    return list(found.values())
