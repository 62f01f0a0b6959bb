"""From MLIR locations to lines of the user's source, and reports that cite them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from torch_mlir import ir

from torchkiln.common.errors import UnsupportedError


def source_line(location: ir.Location) -> str | None:
    """Returns `file.py:line`. The front end gives each op the innermost frame outside PyTorch."""
    if not isinstance(location, ir.FileLineColLoc):
        return None
    return f"{PurePath(location.filename).name}:{location.start_line}"


def at_line(source: str | None) -> str:
    return f" at {source}" if source else ""


def current_line() -> str:
    """Returns ` at file.py:line` for the op that is being rewritten."""
    return at_line(source_line(ir.Location.current))


@dataclass(frozen=True)
class IllegalOp:
    """An op that cannot be compiled."""

    op: str
    source: str | None
    reason: str | None = None


def refusal(illegal_ops: Iterable[IllegalOp], target: str) -> UnsupportedError:
    lines = [
        f"  {item.op} ×{count}{at_line(item.source)}" + (f": {item.reason}" if item.reason else "")
        for item, count in Counter(illegal_ops).items()
    ]
    return UnsupportedError(
        "\n".join([f"these ops cannot be compiled for {target}:", *lines])
        + "\nRewrite them with other ops, in the model or with torchkiln.compile's "
        "decompositions={op: function}, or move them out of the model."
    )
