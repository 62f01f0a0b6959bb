"""Weights that a checkpoint lacked, which transformers has filled with random numbers."""

from collections.abc import Set
from typing import Any

from torch.export import ExportedProgram
from torch.utils.weak import WeakIdKeyDictionary

from torchkiln.common.errors import KilnError

_MOST_NAMED = 4
_missing = (
    WeakIdKeyDictionary()
)  # From each one's storage, which copies of a model share, to its name.


def mark_missing(model: Any, names: Set[str]) -> None:
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in names and tensor.is_floating_point():
            _missing[tensor.untyped_storage()] = name


def has_missing(model: Any) -> bool:
    return any(x.untyped_storage() in _missing for x in model.state_dict().values())


def refuse_missing(program: ExportedProgram) -> None:
    """Refuses a program that reads a missing weight. A task may leave a whole head unused."""
    if not _missing:
        return
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    read = (program.state_dict.get(spec.target) for node, spec in specs if node.users)
    names = [*filter(None, (_missing.get(x.untyped_storage()) for x in read if x is not None))]
    if names:
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        raise KilnError(
            f"the checkpoint lacks {', '.join(names[:_MOST_NAMED])}{more}, which would be random. "
            "Choose a checkpoint that has them, or a task that does not use them."
        )
