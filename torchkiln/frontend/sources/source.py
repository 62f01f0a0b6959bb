"""A model with its example inputs, as the user gave them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln.common.errors import KilnError
from torchkiln.frontend.compat.private import (
    combine_args,
    pytree,
    tree_map_with_path,
)

_PLAIN = (torch.Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class Source:
    """A model and how to call it: the first four arguments of `torchkiln.compile`."""

    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    # Inputs that a caller may leave out, and the number that then fills each.
    fills: dict[str, int] = field(default_factory=dict)
    # False where nobody asked for the dynamic sizes, and another size just compiles again.
    declares_ranges: bool = True
    decompositions: Mapping[Any, Callable[..., Any]] | None = None  # The user's own.
    follows: bool = False  # Its stored sample starts from the state that the one before left.
    keeps_floats: bool = False  # `quantize` and `precision` leave it alone.
    state_is_cache: bool = False  # Of keys and values, which `quantize` may round.
    is_made_up: bool = False  # Whether we made the example, so that it holds nothing of the user's.
    # Makes valid inputs of drawn ones.
    repair: Callable[[Sequence[Any]], list[Any]] = list
    # Buffers of zeros that are only indexed by row, and their rows in the module, which are more.
    state_rows: Sequence[tuple[torch.Tensor, int]] = ()

    @property
    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.args is None and self.kwargs is None:
            return getattr(self.model, "example_inputs", None)
        return () if self.args is None else self.args, self.kwargs or {}

    def dimensions(self) -> dict[tuple[int, int], Any]:
        """Returns the `Dim` that the user gave each (input, axis)."""
        if self.dynamic_shapes is None or self.example is None:
            return {}
        args, kwargs = example = checked_copy(self.example)
        tensors = [id(x) for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        found: dict[tuple[int, int], Any] = {}

        def note(_path: Any, tensor: Any, shape: Any) -> None:
            axes = shape.items() if isinstance(shape, dict) else enumerate(shape or ())
            for axis, size in axes if isinstance(tensor, torch.Tensor) else ():
                found[tensors.index(id(tensor)), axis] = size

        shapes = self.dynamic_shapes
        if isinstance(shapes, dict | tuple | list):
            named = combine_args(self.model, args, kwargs)
            inputs = named if isinstance(shapes, dict) else type(shapes)(named.values())
            tree_map_with_path(note, inputs, shapes, tree_name="inputs")
        return found


def checked_copy(example: Any) -> Any:
    """Returns a copy of the example, and refuses custom objects in it.

    Export would take a tensor that comes twice for one input.
    """

    def prepare(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, _PLAIN):
            where = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:])
            raise KilnError(
                f"the example input {where} is a {type(leaf).__name__}. Inputs can be torch "
                "tensors, numbers, strings and None, in tuples, lists and dicts."
            )
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf

    return pytree.tree_map_with_path(prepare, example)
