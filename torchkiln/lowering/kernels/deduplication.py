"""Finding the plans whose code is the same, so that they share one kernel."""

import dataclasses
import hashlib
from collections.abc import Hashable, Iterable
from typing import Any

from torchkiln.dialect import Op
from torchkiln.dialect.scalar import Scalar, walk
from torchkiln.ir.sizes import Dynamic, symbols_of
from torchkiln.ir.tensor import Tensor, TensorType
from torchkiln.lowering.kernels.launch import Plan


def key_of(plan: Plan) -> Hashable:
    launch = plan.launch
    traits = tuple(_fingerprint(x) if isinstance(x, Op) else x for x in launch.traits)
    types = (*(source.type for source in launch.inputs), *(type for _, type in launch.outputs))
    return plan.name, launch.translation, types, traits, launch.schedule, tuple(plan.grid)


def describe(op: Op) -> str:
    """Names an op by its kind and shapes, and by a hash of the rest, such as its epilogue."""

    def spelled(types: Iterable[TensorType]) -> str:
        return ", ".join("x".join([*map(str, x.shape), x.dtype.name]) for x in types)

    operands = [x for name in op.FIELDS if isinstance(x := getattr(op, name), Tensor)]
    rest = hashlib.sha256(repr(_fingerprint(op)).encode()).hexdigest()[:8]
    return f"{op.NAME}({spelled(x.type for x in operands)}) -> {spelled(op.types)} #{rest}"


def _fingerprint(op: Op) -> Hashable:
    """Returns all of an op that can shape its kernel, apart from which tensors it names."""
    tensors: dict[Tensor, int] = {}

    def describe(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return tensors.setdefault(value, len(tensors)), value.type
        if isinstance(value, Scalar):
            nodes = {node: position for position, node in enumerate(walk([value]))}
            return tuple(
                (node.op, node.dtype, describe(node.detail), *(nodes[x] for x in node.operands))
                for node in nodes
            )
        if isinstance(value, float):
            return value.hex()  # It tells 0.0 from -0.0, and equals itself for a NaN.
        return tuple(map(describe, value)) if isinstance(value, tuple) else value

    return op.NAME, op.types, tuple(describe(getattr(op, name)) for name in op.FIELDS)


def symbols_within(key: Any) -> set[str]:
    if isinstance(key, Dynamic):
        return symbols_of(key)
    if dataclasses.is_dataclass(key):
        key = tuple(vars(key).values())
    return set().union(*map(symbols_within, key)) if isinstance(key, tuple) else set()
