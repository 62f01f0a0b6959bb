"""Loading a `.pt2` file in a process that lacks the model's library. Loading can run code."""

import re
import zipfile
from pathlib import Path

import torch

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend.compat.private import pytree
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.export import custom_ops  # noqa: F401  Registers ours.
from torchkiln.frontend.sources.source import Source

_CONTAINER = re.compile(rb'\\"type\\": \\"([\w.<>]+)\\"')


def _stand_in_for(name: str) -> None:
    """Registers a stand-in for a container class, which needs only to hold its children."""

    class Container:
        def __init__(self, children: list[object], context: object) -> None:
            self.children, self.context = list(children), context

    pytree.register_pytree_node(
        Container,
        lambda node: (node.children, node.context),
        Container,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda node: (
            [(pytree.SequenceKey(i), child) for i, child in enumerate(node.children)],
            node.context,
        ),
    )


def load(path: Path) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = b"".join(
                archive.read(name) for name in archive.namelist() if name.endswith(".json")
            )
            if damaged := archive.testzip():
                raise KilnError(f"{path} is damaged: {damaged} fails its checksum. Copy it again.")
        for name in {match.decode() for match in _CONTAINER.findall(graphs)}:
            if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                _stand_in_for(name)
        with quiet_torch(), path.open("rb") as file:
            return Source(torch.export.load(file))
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(
            f"cannot load {path}: {summarize(error)} Export it again with torch "
            f"{torch.__version__}, "
            "or name the model as file.py:factory."
        ) from error
