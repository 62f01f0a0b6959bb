"""The ops that only reshape a lowered tensor, or bridge it to a torch type."""

from collections.abc import Iterator

from torch_mlir import ir

VIEWS = ("torch_c.", "flow.tensor.reshape", "tensor.collapse_shape", "tensor.expand_shape")


def readers_of(value: ir.Value) -> Iterator[ir.Operation]:
    """Yields the ops that read a value, directly or through views."""
    for op in (use.owner.operation for use in value.uses):
        yield from readers_of(op.result) if op.name.startswith(VIEWS) else [op]
