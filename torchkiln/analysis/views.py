"""Following chains of views."""

from collections.abc import Iterator

from torch_mlir import ir

from torchkiln.dialect import Scatter, Slice, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.movement import View
from torchkiln.ir.tensor import Tensor


def behind_views(tensor: Tensor) -> Tensor:
    while view := producer(tensor, View):
        tensor = view.input
    return tensor


def readers_through_views(tensor: Tensor) -> Iterator[ir.Operation]:
    for reader in tensor.readers:
        view = as_kind(reader, View)
        yield from readers_through_views(view.result) if view else [reader]


def is_scattered_into(tensor: Tensor) -> bool:
    """Returns whether a scatter may overwrite the tensor. Reads of it then cannot be moved."""
    stored = behind_views(tensor)
    scatters = (as_kind(reader, Scatter) for reader in readers_through_views(stored))
    return any(op and behind_views(op.destination) == stored for op in scatters)


def is_sliced(tensor: Tensor) -> bool:
    view = producer(tensor, View)
    return view is not None and (isinstance(view, Slice) or is_sliced(view.input))
