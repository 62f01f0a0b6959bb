"""Reading NumPy's files."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.files import start_of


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


def batches_in(paths: Sequence[str]) -> Iterator[Any]:
    """Yields a batch for each file, and reads a file only when its batch is needed."""
    files: list[Path] = []
    for path in map(Path, paths):
        found = [x for x in sorted(path.glob("*")) if x.suffix.lower() in (".npy", ".npz")]
        if not (found or path.is_file()):
            raise KilnError(f"{path} is neither a file nor a folder of .npz files.")
        files += found or [path]
    return (_as_batch(read_arrays(str(file))) for file in files)


def _as_batch(content: Any) -> Any:
    is_unnamed = isinstance(content, dict) and all(key.startswith("arr_") for key in content)
    return tuple(content.values()) if is_unnamed else content
