"""What `kiln compile MODEL` can name: a `.pt2` file, `file.py:factory` or `hf:MODEL`."""

import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from torchkiln.common.errors import KilnError
from torchkiln.common.shape_options import DynamicAxis, InputShape
from torchkiln.frontend.sources import factory, pt2
from torchkiln.frontend.sources.source import Source

_EXPORT = "torch.export.save(torch.export.export(model, example_inputs), 'model.pt2')"
_ADVICE = {
    "a checkpoint": f"It holds weights but no graph. Load them into the model, then: {_EXPORT}",
    "TorchScript": f"Export the original nn.Module: {_EXPORT}",
    "ONNX": f"Export the PyTorch model that it came from: {_EXPORT}",
    "a compiled module": "Run it with `kiln run`.",
}


def load_source(
    name: str, shapes: Sequence[InputShape] = (), axes: Sequence[DynamicAxis] = ()
) -> Source:
    """Loads a model from a file."""
    script = re.fullmatch(r"(.+\.py)(?::([^:/\\]*))?", name, re.IGNORECASE)
    path = Path(script[1] if script else name)
    if os.path.isdir(path):
        raise KilnError(f"{path} is a folder. For a transformers model, write hf:{path}.")
    if not os.path.isfile(path):
        raise KilnError(f"{path} does not exist. Name a .pt2 file, file.py:factory or hf:MODEL.")
    if script:
        return factory.load(path, script[2], shapes, axes)
    try:
        kind = _kind_of(path)
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror}.") from None
    if kind in _ADVICE:
        raise KilnError(f"{path} is {kind}, not an exported program. {_ADVICE[kind]}")
    if kind is None:
        raise KilnError(
            f"{path} is not an exported program, or it is damaged. Make one with: {_EXPORT}"
        )
    if shapes or axes:
        raise KilnError(
            "a .pt2 file's shapes are fixed. Give dynamic_shapes to torch.export.export instead."
        )
    return pt2.load(path)


def _kind_of(path: Path) -> str | None:
    """Tells what kind of file this is by its content, without running any of it."""
    with path.open("rb") as file:
        start = file.read(64)
    if b"IREE" in start or b"module.fb" in start:
        return "a compiled module"
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        if (
            start.startswith(b"\x80\x02\x8a") or start[8:10] == b'{"'
        ):  # Old torch.save, or safetensors.
            return "a checkpoint"
        return "ONNX" if re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a]", start) else None
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "exported"
    return (
        "TorchScript"
        if "constants.pkl" in names
        else "a checkpoint"
        if "data.pkl" in names
        else None
    )
