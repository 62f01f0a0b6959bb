"""Reading NumPy's files, and calibration data."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.files import start_of

_MOST_CHARACTERS = 1 << 18  # More than calibration reads.


def read_arrays(path: str) -> Any:
    import numpy as np

    try:
        content = np.load(path, allow_pickle=False)
        arrays = content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror or summarize(error)}.") from None
    except Exception:
        raise KilnError(
            f"{path} is not a .npy or .npz file of numbers. Write one with numpy.save."
        ) from None
    if isinstance(arrays, dict) and any(key.endswith("data.pkl") for key in arrays):
        raise KilnError(
            f"{path} is from torch.save, which kiln does not read. Write the tensor with "
            "numpy.save(file, tensor.numpy())."
        )
    return arrays


def holds_arrays(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return start_of(path, 6) == b"\x93NUMPY"


def batches_in(paths: Sequence[str], *, are_texts: bool = False) -> Iterator[Any]:
    """Yields a batch for each file, and reads a file only when its batch is needed."""
    suffixes = (".txt", ".md") if are_texts else (".npz", ".npy")
    files: list[Path] = []
    for path in map(Path, paths):
        found = [x for x in sorted(path.glob("*")) if x.suffix.lower() in suffixes]
        if not (found or path.is_file()):
            raise KilnError(f"{path} is neither a file nor a folder of {suffixes[0]} files.")
        files += found or [path]
    return (_read_text(x) if are_texts else _as_batch(read_arrays(str(x))) for x in files)


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise KilnError(f"{path} is not text in UTF-8. Convert it first.")
    return text


def _as_batch(content: Any) -> Any:
    is_unnamed = isinstance(content, dict) and all(key.startswith("arr_") for key in content)
    return tuple(content.values()) if is_unnamed else content
