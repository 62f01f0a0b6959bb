"""Describing nested arguments and results in a form that needs no torch to follow."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from torchkiln.common.signature import Tree
from torchkiln.frontend.compat.private import TreeSpec


def constant(value: Any) -> Tree:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}  # JSON has no infinity.
    plain = isinstance(value, bool | int | float | str | None)
    return {"constant": value if plain else str(value)}


def _keys(spec: TreeSpec) -> list[Any] | None:
    """Returns the keys of a node that is a mapping, a dataclass or a transformers output."""
    context = spec.context
    if spec.type is collections.defaultdict:
        return context[1]
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # A dataclass lists its fields, then those that are None.
    if isinstance(context, list) and len(context) == spec.num_children:
        return [key if isinstance(key, int | str) else str(key) for key in context]
    return None


def describe(spec: TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = [describe(child, leaves) for child in spec.children()]
    if (keys := _keys(spec)) is not None:
        return {"dict": [[key, child] for key, child in zip(keys, children)]}
    return {"list" if spec.type is list else "tuple": children}


def tensor_paths(tree: Tree, path: str) -> Iterator[tuple[int, str]]:
    """Yields each tensor's position, with a name such as `past.0.key`."""
    ((kind, content),) = tree.items()
    if kind == "tensor":
        yield content, path
    elif kind in ("tuple", "list", "dict"):
        for key, child in content if kind == "dict" else enumerate(content):
            yield from tensor_paths(child, f"{path}.{key}" if path else str(key))
